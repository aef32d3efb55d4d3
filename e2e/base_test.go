package e2e

import (
	"testing"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
)

func TestTemplateOnATemplate(t *testing.T) {
	t.Parallel()
	n, store := newNode(t), t.TempDir()
	base, ref := "file://"+store+"/base:1", "file://"+store+"/app:1"
	n.ok("sbxbuild", "copy", busybox.ref(t), base)
	recipe := writeTree(t, map[string]string{
		"template.yaml": `
name: app
base: ` + base + `
env: {LEVEL: app}
start: [httpd, -f, -p, "127.0.0.1:9090", -h, /home/user]
ready: 9090
warmup: ./warmup.sh
on_restore: hostname > /tmp/restored
`,
		"warmup.sh": `echo "$(wget -qO- 127.0.0.1:8080) $MOTTO $LEVEL" > index.html`,
	})
	built := n.buildResult(recipe, "--push", ref, "--verify")
	if size := built.Size; size.New > size.Total/3 || built.Push.Uploaded > size.New || built.Config.Provenance.Base != string(built.Base.Digest) {
		t.Errorf("it stored %+v, pushed %+v, and inherits from %s", size, built.Push, built.Base)
	}
	if built.Config.Check == nil || built.Config.Machine.Memory != 192<<20 || stageOf(built, "boot").Name != "" {
		t.Errorf("it kept %+v, in stages %+v", built.Config, built.Stages)
	}
	assertEqual(t, "unchanged", n.buildResult(recipe, "--push", ref).Unchanged, true)
	assertEqual(t, "the gate's status", n.try("sbxbuild", buildArgs(recipe, "--push", ref, "--max-size", "1MiB")...).code, cli.ExitGate)
	var changes builder.Difference
	n.json(&changes, "sbxbuild", "diff", base, ref)
	assertEqual(t, "changed files", len(changes.Files), 0)

	other := newNode(t)
	other.ok("sbxpull", "pull", base)
	removeAll(t, store+"/base")
	var pulled host.Template
	if other.json(&pulled, "sbxpull", "pull", ref); pulled.Downloaded > built.Size.New*11/10 {
		t.Errorf("a host with the base downloaded %d bytes, and %d are new", pulled.Downloaded, built.Size.New)
	}
	assertEqual(t, "in a clone", other.sh(other.start(ref).ID, `wget -qO- 127.0.0.1:8080 127.0.0.1:9090; hostname | cmp - /tmp/restored && id -un`),
		"served\nserved "+motto+" app\nuser")
	n.ok("sbxbuild", "copy", busybox.ref(t), ref) // a rollback, to what that host has
	assertContains(t, other.ok("sbxpull", "pull", ref).stdout, "the tag moved from "+string(built.Digest[:19]))
	assertContains(t, other.ok("sbxpull", "pull", ref).stdout, "up to date")
	n.fails("reading the base", "sbxbuild", buildArgs(recipe)...)
	n.assertNoBuilds()
}
