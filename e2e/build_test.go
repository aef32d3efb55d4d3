package e2e

import (
	"bytes"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

// smallRecipe writes a recipe for a small guest, with lines added, beside files.
func smallRecipe(t *testing.T, image, lines string, files map[string]string) string {
	t.Helper()
	all := map[string]string{"template.yaml": "name: demo\nfrom: " + image + "\nmemory: 192MiB\ndisk: 32MiB\n" + lines + "\n"}
	maps.Copy(all, files)
	return writeTree(t, all)
}

// buildResult runs a build that must succeed.
func (n *node) buildResult(recipe string, flags ...string) (r builder.Result) {
	n.t.Helper()
	n.json(&r, "sbxbuild", buildArgs(recipe, flags...)...)
	return r
}

func stageOf(r builder.Result, name string) (stage builder.Stage) {
	if i := slices.IndexFunc(r.Stages, func(s builder.Stage) bool { return s.Name == name }); i >= 0 {
		stage = r.Stages[i]
	}
	return stage
}

// assertNoBuilds checks that no build has left a file, a mount or a process.
func (n *node) assertNoBuilds() {
	n.t.Helper()
	work := filepath.Join(n.dirs.Builds(), "work")
	if left, _ := filepath.Glob(work + "/*/*"); len(left) > 0 {
		n.t.Errorf("left behind: %v", left)
	}
	if mounts, _ := os.ReadFile("/proc/self/mounts"); strings.Contains(string(mounts), work) {
		n.t.Errorf("a mount is left under %s", work)
	}
	if pids := processesIn(work); len(pids) > 0 {
		n.t.Errorf("processes %v are left", pids)
	}
}

// filesWith lists the files below dir that hold text.
func filesWith(t *testing.T, dir, text string) (found []string) {
	t.Helper()
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		if bytes.Contains(data, []byte(text)) {
			found = append(found, path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return found
}

func TestImageSettingsHoldInEveryCommand(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	image := testimage.Busybox(t, testimage.Options{
		Env: []string{"PATH=/opt/kit/bin:/bin", "MOTTO=" + motto, "LEVEL=image"}, User: "user", Workdir: "/home/user",
		Entrypoint: []string{"sh", "-c"}, Cmd: []string{"note start; exec httpd -f -p 127.0.0.1:8080 -h /tmp"},
		Files: map[string]string{
			"opt/kit/bin/note": "#!/bin/sh\necho \"$(id -un) $PWD $PATH $MOTTO $LEVEL\" | tee /tmp/$1\n",
		},
	})
	dir := smallRecipe(t, image, `env: {LEVEL: recipe}
network: none
start: image
ready: {http: "http://localhost:8080/start", command: [note, ready]}
warmup: {run: ./warmup.sh warmup, user: root}
on_restore: hooks/restore
check: check.sh`, map[string]string{
		"warmup.sh":     "\ufeff#!/bin/sh -e\r\nnote $1\r\n",
		"hooks/restore": "note on_restore\r\n",
		"check.sh":      "#!/bin/sh\nnote check\n",
	})
	seen := func(user, level string) string { return user + " /home/user /opt/kit/bin:/bin " + motto + " " + level }

	built := n.buildResult(dir)
	assertEqual(t, "in start", stageOf(built, "start").Output, seen("user", "recipe"))
	assertEqual(t, "in warmup", stageOf(built, "warmup").Output, seen("root", "recipe"))
	assertEqual(t, "in check", stageOf(built, "rehearsal").Output, seen("user", "recipe"))
	if built.Size.HotPages == 0 && !strings.Contains(strings.Join(built.Warnings, ""), "no hot set") {
		t.Error("there is no hot set, and no warning of that")
	}
	if built.Size.HotPages > 0 {
		var clones []string
		for _, c := range built.Clones {
			clones = append(clones, fmt.Sprint(c.Recorded, c.Check > 0))
		}
		// The third has only a request for the ready URL.
		assertEqual(t, "clones that were recorded, and checked", strings.Join(clones, ", "), "true true, true true, true false, false false")
	}
	assertEqual(t, "the stage before the snapshot", stageOf(built, "settle").Name, "settle")
	if p := built.Config.Provenance; p.Source != image || p.SourceDigest == "" || p.KernelDigest == "" || !strings.Contains(p.Recipe, "start: image") {
		t.Errorf("provenance: %+v", p)
	}
	if log, _ := os.ReadFile(built.Log); !bytes.Contains(log, []byte("warmup | "+seen("root", "recipe"))) {
		t.Errorf("the log lacks the warm-up's output:\n%s", log)
	}
	n.assertNoBuilds()

	id := n.start("demo", "-e", "LEVEL=restore").ID
	assertEqual(t, "in ready", n.sh(id, "cat /tmp/ready"), seen("user", "recipe"))
	assertEqual(t, "in on_restore", n.sh(id, "wget -qO- localhost:8080/on_restore"), seen("user", "restore"))
	assertEqual(t, "in exec", n.sh(id, "note exec"), seen("user", "restore"))
	assertEqual(t, "in exec with -e", n.sh(id, "note exec", "-e", "LEVEL=command"), seen("user", "command"))

	t.Run("a bare run would start the server again", func(t *testing.T) {
		assertContains(t, n.in(t).try("sbxpull", "run", "demo").stderr, "CMD is running already", "Address already in use")
	})
	t.Run("nothing changed", func(t *testing.T) {
		again := n.in(t).build(dir)
		assertContains(t, again.stderr, "nothing has changed")
		assertContains(t, again.stdout, "unchanged", built.Digest.String())
	})
	t.Run("the warm-up changed", func(t *testing.T) {
		skipInLab(t, "it adds a boot, and nothing that depends on the VMM")
		n := n.in(t)
		if err := os.WriteFile(filepath.Join(dir, "warmup.sh"), []byte("echo edited > /tmp/warmup"), 0o644); err != nil {
			t.Fatal(err)
		}
		rebuilt := n.buildResult(dir)
		assertContains(t, stageOf(rebuilt, "rootfs").Note, "cached")
		assertEqual(t, "the base", rebuilt.Base.Digest, built.Digest)
		assertEqual(t, "the new build", n.ok("sbxpull", "run", "demo", "--", "cat", "/tmp/warmup").stdout, "edited\n")
		assertEqual(t, "the old build's clone", n.sh(id, "cat /tmp/warmup"), seen("root", "recipe"))
	})
}

// muslImage holds one program, echo, and the musl loader that it needs.
func muslImage(t *testing.T) string {
	dir := writeTree(t, map[string]string{"echo.c": "#include <stdio.h>\nint main(int n, char **v) { return puts(v[1]) < 0; }\n"})
	if out, err := exec.Command(testimage.Tool(t, "musl-gcc"), "-o", dir+"/echo", dir+"/echo.c").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	loaders, _ := filepath.Glob("/lib/ld-musl-*.so.1")
	files := map[string]string{}
	for name, path := range map[string]string{"bin/echo": dir + "/echo", loaders[0]: loaders[0]} {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		files[name] = string(data)
	}
	return testimage.Layout(t, testimage.Options{Files: files})
}

func TestOneRecipeOverAnyBase(t *testing.T) {
	t.Parallel()
	dir := smallRecipe(t, "replaced", "network: none\nwarmup: [echo, warm]\ncheck: [echo, checked]", nil)
	for name, image := range map[string]func(*testing.T) string{
		"Debian": func(t *testing.T) string { return baseImage(t, "terminal") }, "busybox": busyboxImage, "musl": muslImage,
	} {
		t.Run(name, func(t *testing.T) {
			skipInLab(t, "the image makes no difference to the VMM")
			assertContains(t, newNode(t).build(dir, "--from", image(t)).stderr, "warmup | warm", "check | checked")
		})
	}
	t.Run("another architecture", func(t *testing.T) {
		other := map[string]string{"amd64": "arm64", "arm64": "amd64"}[runtime.GOARCH]
		r := newNode(t).fails("stage inputs", "sbxbuild", buildArgs(dir, "--from", testimage.Busybox(t, testimage.Options{Arch: other}))...)
		assertContains(t, r.stderr, "amd64", "arm64")
		assertEqual(t, "status", r.code, cli.ExitInvalid)
	})
}

func TestImageWithOneStaticProgram(t *testing.T) {
	t.Parallel()
	skipInLab(t, "the image makes no difference to the VMM")
	_, program := testimage.BusyboxBinary(t)
	bare := testimage.Options{Files: map[string]string{"busybox": program}}
	dangling := bare
	dangling.Entries = []testimage.Entry{testimage.Symlink("etc/resolv.conf", "../run/resolve/stub.conf")}
	for name, options := range map[string]testimage.Options{"bare": bare, "dangling resolv.conf": dangling} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.build(smallRecipe(t, testimage.Layout(t, options), "start: [/busybox, httpd, -f, -p, 80]\nready: 80", nil))
			assertContains(t, n.ok("sbxpull", "run", "demo", "--", "/busybox", "ps").stdout, "httpd -f")
		})
	}
	t.Run("a shell string", func(t *testing.T) {
		dir := smallRecipe(t, testimage.Layout(t, bare), "check: /busybox true", nil)
		r := newNode(t).fails("template.yaml:5): the image has no shell", "sbxbuild", buildArgs(dir)...)
		assertEqual(t, "status", r.code, cli.ExitInvalid)
	})
}
