package yamlfile_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/base/yamlfile"
)

type settings struct {
	Name    string
	MaxSize int64
	Tags    []string
	Headers map[string]string
	Lazy    bool
	Pool    int
	Every   time.Duration
}

func parse(text string) (s settings, err error) {
	err = yamlfile.Parse("f.yaml", []byte(text), yamlfile.Fields{
		"name":     yamlfile.String(&s.Name),
		"max_size": yamlfile.Size(&s.MaxSize),
		"tags":     yamlfile.Strings(&s.Tags),
		"headers":  yamlfile.StringMap(&s.Headers),
		"lazy":     yamlfile.Bool(&s.Lazy),
		"pool": yamlfile.Fields{
			"size":  yamlfile.Int(&s.Pool, 0, 8),
			"every": yamlfile.Duration(&s.Every),
		}.Decode,
	}.Decode)
	return s, err
}

func TestDecodes(t *testing.T) {
	for text, want := range map[string]settings{
		"":                                       {},
		"# nothing\nname:\n":                     {},
		"---\nname: 1.10\n---\n":                 {Name: "1.10"},
		"\ufeffName: a\r\nmaxSize: 1 gb\r\n":     {Name: "a", MaxSize: 1 << 30},
		"name: &n a\ntags: [*n, b]":              {Name: "a", Tags: []string{"a", "b"}},
		"tags: one\nlazy: Yes":                   {Tags: []string{"one"}, Lazy: true},
		"headers: {A: no, a: 007}":               {Headers: map[string]string{"A": "no", "a": "007"}},
		"pool:\n  size: '4'\n  every: 2 minutes": {Pool: 4, Every: 2 * time.Minute},
	} {
		got, err := parse(text)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%q: error %v\n%s", text, err, diff)
		}
	}
}

func TestErrorsHaveTheirPlace(t *testing.T) {
	for text, want := range map[string]string{
		"name: a\nnmae: b":          `f.yaml:2: unknown key "nmae": did you mean "name"?`, //nolint:misspell // the mistake under test
		"pool:\n  colour: red":      `f.yaml:2: pool: unknown key "colour": want one of every, size`,
		"name: a\n\nNAME: b":        `f.yaml:3: "NAME" is already set on line 1`,
		"pool:\n  size: 9":          `f.yaml:2: pool.size: "9" is not a whole number from 0 to 8`,
		"max_size: 2\nlazy: maybe":  "f.yaml:1: max_size: \"2\" has no unit: write 2GiB\nf.yaml:2: lazy: ",
		"tags:\n- a\n- [b]":         `f.yaml:3: tags: want a single value, not a list`,
		"name:a":                    `f.yaml:1: want "key: value" pairs, not the text "name:a"`,
		"```yaml\nname: a\n```":     `f.yaml:1: this is a Markdown fence`,
		"lazy: no\nname:\u00a0a":    `f.yaml:2: the line has a no-break space`,
		"name: a: b":                `f.yaml:1: mapping values are not allowed in this context: check the indentation`,
		"pool:\n\tsize: 1":          `f.yaml:2: the line is indented with a tab`,
		"name: a\ntags: [*.x.test]": `put a value that starts with "*" or "&" in quotes`,
		"name: !a b":                `f.yaml:1: name: YAML reads "!a" as a tag`,
		"name: a\n---\nname: b":     `f.yaml:2: a second document starts here`,
		"name: a\n# caf\xe9":        `f.yaml:2: the text is not UTF-8`,
		"tags: &p [*p]":             `f.yaml:1: *p is inside the value that it names`,
		"name: &a " + strings.Repeat("a", 100_000) + "\ntags: [" + strings.Repeat("*a,", 40_000) + "]":                                   `f.yaml:2: aliases expand the file past the limit of 1 MiB`,
		"tags: [&a [" + strings.Repeat("'',", 2000) + "], &b [" + strings.Repeat("*a,", 100) + "],\n" + strings.Repeat("*b,", 100) + "]": `f.yaml:2: aliases expand`,
		"headers: &p {}\npool: {<<: *p}": `f.yaml:2: pool: merging with "<<" is not supported`,
		strings.Repeat("#\n", 200_000):   `f.yaml: the file is larger than the limit of 256 KiB`,
	} {
		_, err := parse(text)
		if _, ok := errors.AsType[*yamlfile.Error](err); !ok || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q:\n got %v\nwant %s", text, err, want)
		}
	}
}
