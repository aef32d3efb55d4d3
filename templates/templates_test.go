package templates_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/templates"
)

func TestWhatInitWritesPassesLint(t *testing.T) {
	for _, example := range append(templates.Examples(), "", "Chromium") {
		dir := filepath.Join(t.TempDir(), "new", "toolbox")
		if _, err := templates.Init(dir, example); err != nil {
			t.Fatal(err)
		}
		r, err := recipe.Load(dir)
		if err != nil {
			t.Fatalf("example %q: %v", example, err)
		}
		if err := builder.Lint(builder.Options{Recipe: r}); err != nil || len(r.Warnings) > 0 {
			t.Errorf("example %q: %v, with the warnings %q", example, err, r.Warnings)
		}
	}
}

func TestInitNeverOverwrites(t *testing.T) {
	for _, c := range []struct {
		existing, example string
		want              error
		files             int
	}{
		{"Dockerfile", "", nil, 2},
		{"template.yaml", "", fs.ErrExist, 1},
		{"Template.yml", "", fs.ErrExist, 1},
		{"warmup.sh", "chromium", fs.ErrExist, 1},
		{"other", "../terminal", templates.ErrNoExample, 1},
	} {
		dir := t.TempDir()
		mine := filepath.Join(dir, c.existing)
		if err := os.WriteFile(mine, []byte("mine"), 0o644); err != nil {
			t.Fatal(err)
		}
		_, err := templates.Init(dir, c.example)
		entries, _ := os.ReadDir(dir)
		if content, _ := os.ReadFile(mine); !errors.Is(err, c.want) || len(entries) != c.files || string(content) != "mine" {
			t.Errorf("%+v: got %v and %d files, and the file holds %q", c, err, len(entries), content)
		}
	}
}
