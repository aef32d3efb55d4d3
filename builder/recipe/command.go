package recipe

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/base/yamlfile"
)

// Command is something to run in the guest. Exactly one of Argv, Shell, Script,
// Image and HealthCheck is set.
type Command struct {
	Argv []string `json:"argv,omitempty"`
	// Shell is a line for /bin/sh -c.
	Shell  string  `json:"shell,omitempty"`
	Script *Script `json:"script,omitempty"`
	// Image stands for the image's ENTRYPOINT and CMD.
	Image bool `json:"image,omitempty"`
	// HealthCheck stands for the image's HEALTHCHECK.
	HealthCheck bool `json:"healthCheck,omitempty"`

	// User is empty for the template's own.
	User string `json:"user,omitempty"`
	// Timeout is zero for a command that is left running.
	Timeout time.Duration `json:"timeoutNanos,omitempty"`
	// Line is the command's line in the recipe.
	Line int `json:"line"`
}

// Script is a file from beside the recipe, to be run in the guest.
type Script struct {
	// Name is the file's name as the recipe has it.
	Name string `json:"name"`
	// Data is the file. Text has LF line ends and no byte order mark.
	Data []byte `json:"-"`
	// Rest is the shell text that followed the name.
	Rest string `json:"rest,omitempty"`
}

// String returns the command much as the recipe has it.
func (c *Command) String() string {
	switch {
	case c.Image:
		return "the image's ENTRYPOINT and CMD"
	case c.HealthCheck:
		return "the image's HEALTHCHECK"
	case c.Script != nil:
		return strings.TrimSpace(c.Script.Name + " " + c.Script.Rest)
	}
	return cmp.Or(c.Shell, strings.Join(c.Argv, " "))
}

func (p *parser) start(n yamlfile.Node) error {
	if err := p.command(&p.Start, 0)(n); err != nil {
		return err
	}
	if p.Start.Timeout != 0 {
		return errors.New(`this command is left running, so it has no timeout: set one under "ready"`)
	}
	if strings.EqualFold(p.Start.Shell, "image") {
		p.Start.Shell, p.Start.Image = "", true
	}
	return nil
}

// command decodes a shell string, an argv list or {run, user, timeout}.
func (p *parser) command(dst **Command, defaultTimeout time.Duration) yamlfile.Decoder {
	return func(n yamlfile.Node) error {
		c := &Command{Timeout: defaultTimeout}
		*dst = c
		if !n.IsMap() {
			return p.program(c)(n)
		}
		err := yamlfile.Fields{
			"run":     p.program(c),
			"user":    yamlfile.Value(&c.User, parseUser),
			"timeout": timeout(&c.Timeout),
		}.Decode(n)
		if err == nil && c.Line == 0 {
			return errors.New(`"run" is missing`)
		}
		return err
	}
}

func timeout(dst *time.Duration) yamlfile.Decoder {
	return yamlfile.Duration(dst).Then(func() error {
		if *dst <= 0 {
			return errors.New("a timeout must be more than zero")
		}
		return nil
	})
}

func (p *parser) program(c *Command) yamlfile.Decoder {
	return func(n yamlfile.Node) error {
		c.Line = n.Line()
		var words []string
		err := n.Items(func(n yamlfile.Node) error {
			word, err := n.Text()
			words = append(words, word)
			return err
		})
		switch {
		case err != nil:
			return err
		case len(words) == 0 || strings.TrimSpace(words[0]) == "":
			return errors.New("the command is empty")
		case slices.ContainsFunc(words, func(word string) bool { return strings.Contains(word, "\x00") }):
			return errors.New("the command holds a NUL character")
		case !n.IsList():
			return p.shellOrScript(c, n, strings.TrimSpace(words[0]))
		case strings.Contains(words[0], " "):
			p.warn(n, "a list is one program and its arguments, so %q is taken as a program's name: for several commands, write one string", words[0])
		}
		c.Argv = words
		return nil
	}
}

// shellOrScript decides whether line runs a file from beside the recipe. It
// does if it is that file's name, or starts with a name that has a slash or a
// dot: a file called chromium must not capture "chromium --headless".
func (p *parser) shellOrScript(c *Command, n yamlfile.Node, line string) error {
	first, rest := line, ""
	if i := strings.IndexFunc(line, unicode.IsSpace); i >= 0 {
		first, rest = line[:i], line[i:]
	}
	candidates := []Script{{Name: line}}
	if rest != "" && strings.ContainsAny(first, `./\`) {
		candidates = append(candidates, Script{Name: first, Rest: strings.TrimLeft(rest, " \t")})
	}
	for _, script := range candidates {
		var err error
		if script.Data, err = p.readBeside(script.Name); err != nil || script.Data != nil {
			c.Script = &script
			return err
		}
	}
	if i := strings.IndexAny(line, "\u00a0\u2018\u2019\u201c\u201d"); i >= 0 {
		p.warn(n, "the shell takes %+.1q for neither a space nor a quote: if it was pasted, type it again", line[i:])
	}
	if strings.HasPrefix(first, "./") || !filepath.IsAbs(first) && strings.HasSuffix(first, ".sh") {
		p.warn(n, "%s is not beside the recipe, so it must be in the image", first)
	}
	c.Shell = line
	return nil
}

// readBeside returns the named file from the recipe's directory, or nil if
// there is none. Absolute names are the guest's.
func (p *parser) readBeside(name string) ([]byte, error) {
	if filepath.IsAbs(name) || strings.HasPrefix(name, `\`) {
		return nil, nil
	}
	path := p.hostPath(name)
	if strings.ContainsAny(name, `./\`) {
		path = inAnyCase(path)
	}
	info, err := os.Stat(path)
	switch {
	case err != nil || !info.Mode().IsRegular():
		return nil, nil //nolint:nilerr // most commands are no file's name
	case !within(p.Dir(), path):
		// The file would be published in the snapshot.
		return nil, fmt.Errorf("%s is outside the recipe's directory: copy it in", name)
	case info.Size() > maxBesideSize:
		return nil, fmt.Errorf("%s is larger than the limit of %s: put it in the image", name, units.FormatSize(maxBesideSize))
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	// A NUL marks a program, or a script with a binary tail, whose bytes must stay.
	if text := textfile.Normalize(data); !bytes.Contains(text, []byte{0}) {
		data = text
	}
	return append([]byte{}, data...), nil
}

// within reports whether path is under dir once links are followed.
func within(dir, path string) bool {
	resolve := func(path string) string {
		abs, _ := filepath.Abs(path)
		resolved, _ := filepath.EvalSymlinks(abs)
		return resolved
	}
	rel, err := filepath.Rel(resolve(dir), resolve(path))
	return err == nil && filepath.IsLocal(rel)
}
