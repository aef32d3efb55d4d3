package builder

import (
	"errors"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestLintOfARecipeWithABase(t *testing.T) {
	for text, want := range map[string]string{
		"base: terminal:1\nwarmup: date": "",
		"base: file://../store/app:1":    "",
		"base: app":                      "template.yaml:2: base: the build would replace its own base",
		"base: two words":                "template.yaml:2: base: ",
		"base: a\nfrom: b":               `template.yaml:3: from: the template that "base" names, on line 2`,
		"base: a\nMemory: 2GiB":          "template.yaml:3: ",
		"base: a\ntarget: final":         "template.yaml:3: target: it has no effect",
	} {
		r, err := recipe.Parse("/src/app/template.yaml", []byte("name: app\n"+text))
		if err == nil {
			err = Lint(Options{Recipe: r})
		}
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || !errors.Is(err, ErrInvalid) && !errors.Is(err, recipe.ErrInvalid)) {
			t.Errorf("%q: %v", text, err)
		}
		if err == nil && strings.Contains(text, "file:") {
			if ref, _ := (&Options{Recipe: r}).parentRef(); ref.String() != "file:///src/store/app:1" {
				t.Errorf("%q is %s", text, ref)
			}
		}
	}
}

func TestTemplatesThatCannotBeABase(t *testing.T) {
	agent := snapshotfmt.Agent{Capabilities: []string{wire.OpHold.String()}}
	hook := &snapshotfmt.Command{Argv: []string{shell, scriptDir + "/setup.sh"}}
	r := &recipe.Recipe{Warmup: &recipe.Command{Script: &recipe.Script{Name: "setup.sh"}}}
	for want, bundle := range map[string]snapshotfmt.Bundle{
		"build it again":   {Config: &snapshotfmt.Config{}},
		"project mounted":  {Config: &snapshotfmt.Config{Agent: agent}, Project: "project.ext4"},
		"rename that file": {Config: &snapshotfmt.Config{Agent: agent, OnRestore: hook}},
	} {
		b := &build{recipe: r, parent: &parent{Lease: &cache.Lease{Bundle: bundle}}}
		if err := b.checkParent(bundle.Config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}
