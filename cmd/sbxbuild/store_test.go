package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// storeCommand runs one of the commands that work on stores, with fresh flags.
func storeCommand(t *testing.T, args ...string) (string, error) {
	cmd := newRoot()
	cmd.SilenceUsage, cmd.SilenceErrors = true, true
	cmd.PersistentFlags().Bool("json", false, "")
	var stdout bytes.Buffer
	cmd.SetOut(&stdout)
	cmd.SetErr(t.Output())
	cmd.SetArgs(args)
	err := cmd.ExecuteContext(t.Context())
	t.Logf("sbxbuild %s\n%s", strings.Join(args, " "), &stdout)
	return stdout.String(), err
}

func TestStoreCommands(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("SBX_HOME", filepath.Join(dir, "home"))
	t.Setenv("SBX_KEY_PASSWORD", "")
	says := func(want string, args ...string) string {
		t.Helper()
		out, err := storeCommand(t, args...)
		if err != nil || !strings.Contains(out, want) {
			t.Fatalf("%q: want %q in the output, got %v", args, want, err)
		}
		return out
	}
	refuses := func(usage bool, want string, args ...string) {
		t.Helper()
		_, err := storeCommand(t, args...)
		if _, isUsage := errors.AsType[*cli.ExitError](err); err == nil || isUsage != usage || !strings.Contains(err.Error(), want) {
			t.Fatalf("%q: got %v, want %q", args, err, want)
		}
	}

	says("fleet.pub", "keygen", "fleet")
	refuses(false, "fleet.key exists", "keygen", "fleet")
	if info, err := os.Stat("fleet.key"); err != nil || info.Mode().Perm() != 0o600 {
		t.Fatalf("the private key is %v: %v", info, err)
	}

	local := storetest.Open(t, "web", registry.Options{LocalDir: filepath.Join(dir, "home", "data", "store")})
	var pushed [2]registry.Result
	for i := range pushed {
		tpl := snapshottest.New(t, snapshottest.Options{Name: "web", Pages: 16, Seed: uint64(i)})
		storetest.Fill(t, local, tpl)
		_, err := registry.Publish(t.Context(), local, "dev", tpl.Manifest, registry.PublishOptions{})
		fatal.If(t, err)
		out := says(string(tpl.Digest), "push", "web:dev", "file://./staging/web:nightly", "--json")
		fatal.If(t, json.Unmarshal([]byte(out), &pushed[i]))
	}
	old, current := string(pushed[0].Digest), string(pushed[1].Digest)
	refuses(true, "--sign-key is empty", "push", "web:dev", "file://./staging/web:nightly", "--sign-key", "")
	refuses(true, "names no registry", "push", "web:dev", "team/web")
	refuses(false, "web:absent", "push", "web:absent", "file://./staging/web")

	says(current, "sign", "--key", "fleet.key", "file://./staging/web:nightly")
	says(current, "copy", "file://./staging/web:nightly", "file://./prod/web:stable")
	refuses(false, "cannot become", "copy", "file://./staging/web:nightly", "file://./prod/web@"+old)
	keys, err := sign.LoadKeys("fleet.pub")
	fatal.If(t, err)
	prod := storetest.Open(t, "file://./prod/web", registry.Options{})
	variants, err := registry.Variants(t.Context(), prod, "stable")
	fatal.If(t, err)
	_, err = registry.Verify(t.Context(), prod, variants[0], keys)
	fatal.If(t, err)

	says(old, "tag", "file://./staging/web:"+pushed[0].BuildTag, "good", "--if-current", "none")
	refuses(false, "names "+old, "tag", "file://./staging/web:nightly", "good", "--if-current", current)
	refuses(true, "takes a digest", "tag", "file://./staging/web:nightly", "good", "--if-current", "")
	refuses(true, "sbxbuild copy", "tag", "file://./staging/web:nightly", "file://./prod/web:good")
	says(old, "tag", "file://./staging/web:nightly", "file://./staging/web:good", "--if-current", old)
	short := func(d string) string { return d[len("sha256:"):][:12] }
	says(old, "tag", "file://./staging/web@"+short(old), "good", "--if-current", short(current))
	refuses(false, "names "+old, "tag", "file://./staging/web:nightly", "good", "--if-current", short(current))
	says(current, "tag", "file://./staging/web@SHA256:"+strings.ToUpper(short(current)), "good")
	says(current, "copy", "file://./staging/web@"+short(current), "file://./prod/web:stable")
	refuses(false, "no build's digest starts so", "rm", "file://./prod/web@"+short(old))
	says(current, "tag", short(current), "dev")
	says(current, "tag", current, "dev")
	says("good,nightly", "ls", "file://./staging/web")

	refuses(false, "keep-last", "prune", "file://./staging/web")
	says("would delete 1 of 2 builds", "prune", "file://./staging/web", "--keep-last", "1", "--dry-run")
	says("deleted 0 of 2 builds", "prune", "file://./staging/web", "--keep-last", "1", "--keep-within", "7d")
	says(pushed[0].BuildTag, "prune", "file://./staging/web", "--keep-last", "1")

	says("dev", "ls")
	refuses(true, "lower case", "rm", "web:dev", "Web")
	says("freeing", "rm", "web:dev")
	refuses(false, "not found", "rm", "web:dev")
	says("[]", "ls", "--json")
}

func TestWhichCommandsKeepOtherHostsVariants(t *testing.T) {
	t.Setenv("SBX_HOME", t.TempDir())
	source := "file://" + t.TempDir() + "/web"
	store := storetest.Open(t, source, registry.Options{})
	for _, arch := range []string{"amd64", "arm64"} {
		platform := snapshotfmt.Platform{Arch: arch, VMM: "qemu", VMMVersion: "7.2.0", SnapshotVersion: "7.2", Emulated: true}
		tpl := snapshottest.New(t, snapshottest.Options{Name: "web", Pages: 16, Platform: platform})
		storetest.Fill(t, store, tpl)
		_, err := registry.Publish(t.Context(), store, arch, tpl.Manifest, registry.PublishOptions{})
		fatal.If(t, err)
	}
	for command, want := range map[string]int{"copy": 1, "copy --merge": 2, "push": 2, "push --replace": 1} {
		dest := "file://" + t.TempDir() + "/web:latest"
		for _, arch := range []string{"amd64", "arm64"} {
			_, err := storeCommand(t, append(strings.Fields(command), source+":"+arch, dest)...)
			fatal.If(t, err)
		}
		variants, err := registry.Variants(t.Context(), storetest.Open(t, dest, registry.Options{}), "latest")
		if err != nil || len(variants) != want {
			t.Errorf("%s left %d variants, want %d: %v", command, len(variants), want, err)
		}
	}
}

func TestTheRootOfAStore(t *testing.T) {
	t.Setenv("SBX_HOME", t.TempDir())
	for _, kind := range []string{storetest.Dir, storetest.S3, storetest.OCI} {
		p := storetest.NewSite(t, kind).NewPlace(t)
		for _, name := range []string{"web", "db"} {
			for seed := range uint64(2) {
				store, tpl := p.Open(t, name), snapshottest.New(t, snapshottest.Options{Pages: 16, Seed: seed})
				storetest.Fill(t, store, tpl)
				_, err := registry.Publish(t.Context(), store, "v", tpl.Manifest, registry.PublishOptions{})
				fatal.If(t, err)
			}
		}
		for _, root := range []string{p.Ref(""), strings.TrimSuffix(p.Ref(""), "/")} {
			if _, err := storeCommand(t, "prune", root, "--keep-last", "1"); err == nil || !strings.Contains(err.Error(), p.Ref("web")) {
				t.Errorf("prune %s: got %v", root, err)
			}
			if out, err := storeCommand(t, "ls", root); err != nil || strings.Count(out, "build-") != 4 {
				t.Errorf("ls %s: got %v", root, err)
			}
		}
		if out, err := storeCommand(t, "prune", p.Ref(""), "--keep-last", "1", "--all"); err != nil || strings.Count(out, "deleted 1 of 2 builds") != 2 {
			t.Errorf("prune --all in %s: got %v", kind, err)
		}
	}
}

func TestDoctorNamesWhatAStoreLacks(t *testing.T) {
	t.Setenv("SBX_HOME", t.TempDir())
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	if out, err := storeCommand(t, "doctor", "file://"+t.TempDir()+"/web"); err != nil || !strings.Contains(out, "works: pull, push, prune.") {
		t.Errorf("in a directory: %v", err)
	}
	out, err := storeCommand(t, "doctor", testserver.Registry(t, testserver.RegistryOptions{NoDelete: true}).Ref("web"))
	if err == nil || !strings.Contains(err.Error(), "delete a build") || !strings.Contains(out, "works: pull, push;") || !strings.Contains(out, "fix: turn deletion on") {
		t.Errorf("in a registry that deletes nothing: %v", err)
	}
}

func TestRootfsTakesTheConfiguredRoute(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := testserver.Registry(t)
	img, err := image.Open(t.Context(), testimage.Layout(t, testimage.Options{}, testimage.Tar(t, testimage.File("a", "b"))), image.Options{})
	fatal.If(t, err)
	_, err = image.Write(t.Context(), server.Ref("base:v"), img)
	fatal.If(t, err)
	for name, route := range testserver.ClosedNetwork(t, server, "base:v") {
		t.Setenv("SBX_HOME", t.TempDir())
		dirs, err := home.Find("")
		fatal.If(t, err)
		fatal.If(t, os.MkdirAll(dirs.Config, 0o700))
		fatal.If(t, os.WriteFile(dirs.ConfigFile(), []byte(route.Config), 0o600))
		if _, err := storeCommand(t, "rootfs", route.Image, "-o", t.TempDir()+"/disk", "--free", "0"); err != nil {
			t.Errorf("by %s: %v", name, err)
		}
	}
}
