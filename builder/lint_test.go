package builder

import (
	"errors"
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
