package builder

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestBadOptionsAreRefusedBeforeAnyWork(t *testing.T) {
	ref := func(s string) registry.Ref { return fatal.Must(registry.ParseRef(s)) }
	for want, opts := range map[string]Options{
		"use --push":             {Tag: ref("file:///store/demo:v1")},
		"names no store":         {Push: ref("demo:v1")},
		"name a tag":             {Push: ref("file:///store/demo@sha256:" + strings.Repeat("0", 64))},
		"contradict each other":  {Base: ref("demo:v1"), NoBase: true},
		"are for a Dockerfile":   {BuildArgs: map[string]string{"A": "b"}},
		"unknown VMM":            {VMM: "kvm"},
		"allowlist entry":        {Allow: []string{"example.test:port"}},
		"two to see that clones": {Verify: true, Clones: 1},
	} {
		opts.Home = filepath.Join(t.TempDir(), "home")
		opts.Recipe = fatal.Must(recipe.Parse("template.yaml", []byte("from: scratch")))
		if _, err := Build(t.Context(), opts); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
		if _, err := os.Stat(opts.Home); err == nil {
			t.Errorf("%s: the build began", want)
		}
	}
}

func TestResolve(t *testing.T) {
	script := func(name, data, rest string) recipe.Command {
		return recipe.Command{Script: &recipe.Script{Name: name, Data: []byte(data), Rest: rest}}
	}
	process := snapshotfmt.Process{Entrypoint: []string{"/init", "--"}, Cmd: []string{"serve"}}
	for _, c := range []struct {
		command recipe.Command
		want    []string
	}{
		{recipe.Command{Image: true}, []string{"/init", "--", "serve"}},
		{recipe.Command{Shell: "a && b"}, []string{"/bin/sh", "-c", "a && b"}},
		{script("./a.py", "#!/usr/bin/env python3", ""), []string{"/run/sbx/recipe/a.py"}},
		{script(`.\bin\tool`, "\x7fELF", ""), []string{"/run/sbx/recipe/bin/tool"}},
		{script("../demo/plain.sh", "echo", ""), []string{"/bin/sh", "/run/sbx/recipe/demo/plain.sh"}},
		{script("it's;$x.sh", "#!/bin/sh", "-v > log"), []string{"/bin/sh", "-c", `'/run/sbx/recipe/it'\''s;$x.sh' -v > log`}},
	} {
		if diff := cmp.Diff(c.want, resolve(&c.command, process).Argv); diff != "" {
			t.Error(diff)
		}
	}
}

func TestAStageThatIsStuckEndsWithItsName(t *testing.T) {
	j := fatal.Must(newJob(t.Context(), t.TempDir(), "", nil, nil))
	result, err := j.finish(j.stage(t.Context(), "pack", time.Millisecond, func(ctx context.Context, _ *Stage) error {
		<-ctx.Done()
		return fmt.Errorf("writing a pack: %w", ctx.Err())
	}))
	if want := "stage pack: timed out after 1ms"; fmt.Sprint(err) != want || result.Failure.Stage != "pack" {
		t.Errorf("got %v and %+v, want %s", err, result.Failure, want)
	}
}

func TestASecretAnywhereInTheSnapshotIsRefused(t *testing.T) {
	const secret = `made-up<"secret">`
	plant := func(path string) {
		f := fatal.Must(os.OpenFile(path, os.O_WRONLY, 0))
		defer f.Close()
		fatal.Must(f.WriteAt([]byte(secret), 5<<20-3)) // past a hole, and across two pages
	}
	for where, leak := range map[string]func(*snapshotfmt.Bundle){
		"":                   func(*snapshotfmt.Bundle) {},
		"the guest's memory": func(b *snapshotfmt.Bundle) { plant(b.Memory) },
		"the guest's disk":   func(b *snapshotfmt.Bundle) { plant(b.Scratch) },
		"the device state":   func(b *snapshotfmt.Bundle) { plant(b.VMState) },
		"the recipe":         func(b *snapshotfmt.Bundle) { b.Config.Provenance.Recipe = "# " + secret },
		"image's settings":   func(b *snapshotfmt.Bundle) { b.Config.Process.Labels = map[string]string{"token": secret} },
	} {
		secrets := map[string][]byte{"token": []byte(secret + "\n")}
		j := fatal.Must(newJob(t.Context(), t.TempDir(), "", nil, redact.New(secrets)))
		b := &build{job: j, opts: Options{Secrets: secrets}, bundle: snapshottest.NewBundle(t, snapshottest.Options{Pages: 8})}
		leak(b.bundle)
		_, err := j.finish(b.searchSnapshot(t.Context()))
		if errors.Is(err, ErrGate) != (where != "") || !strings.Contains(fmt.Sprint(err), where) {
			t.Errorf("a secret in %q: got %v", where, err)
		}
	}
}

func TestSharedTraits(t *testing.T) {
	if got := sharedTraits([]identity{{"a", "b", "c"}, {"b", "c", "a"}}); got != nil {
		t.Errorf("distinct clones share %v", got)
	}
	got := sharedTraits([]identity{{"r1", "h1", "m1"}, {"r2", "h2", "m1"}, {"r1", "h3", "m1"}})
	if want := []string{"randomness", "machine-id"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
