package builder

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/builder/recipe"
)

func TestLintAndBuildRefuseTheSameImageNames(t *testing.T) {
	for _, name := range []string{"file:///images/base:1", "s3://bucket/base", "./base.tar", "oci:", "docker-daemon:base", "two words", "base@sha256:00"} {
		r, err := recipe.Parse("template.yaml", []byte("name: a\nfrom: '"+name+"'"))
		if err != nil {
			t.Fatal(err)
		}
		opts := Options{Recipe: r, Home: t.TempDir()}
		linted := Lint(opts)
		if !errors.Is(linted, ErrInvalid) || !strings.HasPrefix(linted.Error(), "template.yaml:2: from: image "+name) {
			t.Fatalf("%s: %v", name, linted)
		}
		if _, err := Build(t.Context(), opts); err == nil || err.Error() != linted.Error() {
			t.Errorf("%s: the build says %v", name, err)
		}
		if opts.From = "oci:layout"; Lint(opts) != nil {
			t.Errorf("%s is refused although --from replaces it", name)
		}
	}
}

func TestLintKnowsWhatTheImageLacks(t *testing.T) {
	for _, c := range []struct{ dockerfile, lines, want string }{
		{"FROM scratch", "start: image\nready: 80", "template.yaml:2: the image has neither ENTRYPOINT nor CMD"},
		{"FROM scratch\nCMD a", "start: image\nready: image", "template.yaml:3: the image has no HEALTHCHECK"},
		{"FROM base\nHEALTHCHECK NONE", "ready: {command: Image, timeout: 1m}", "template.yaml:2: the image has no HEALTHCHECK"},
		{"FROM scratch\nCMD a\nHEALTHCHECK CMD b", "start: image\nready: image", ""},
		{"FROM base", "start: image\nready: image", ""},
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(c.dockerfile), 0o644); err != nil {
			t.Fatal(err)
		}
		r, err := recipe.Parse(filepath.Join(dir, "template.yaml"), []byte("dockerfile: Dockerfile\n"+c.lines))
		if err != nil {
			t.Fatal(err)
		}
		if err := Lint(Options{Recipe: r}); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
