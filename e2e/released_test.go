package e2e

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// released returns the node as the last release's programs see it.
func (n *node) released() *node {
	n.t.Helper()
	out, err := exec.Command("../scripts/released", "--cached").Output()
	if err != nil {
		n.t.Skip("the last release is not built: run scripts/released, as `make test` does")
	}
	old := *n
	old.bin = filepath.Join(strings.TrimSpace(string(out)), "bin")
	old.env = append(slices.Clone(n.env), "SBX_AGENT="+filepath.Join(old.bin, "sbxagent"))
	return &old
}

func TestTheLastReleasesTemplatesAndSandboxes(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it takes a build of its own")
	n := newNode(t)
	old := n.released()
	dir, _ := busybox.recipe(t)
	old.build(dir, "-t", "old:1")
	flags := []string{"--secret", "id=key,env=KEY", "--state", "v", "--state-size", "64MiB", "-p", "0:8080"}
	n.env, old.env = append(n.env, "KEY=opensesame"), append(old.env, "KEY=opensesame")

	for _, c := range []struct {
		starter *node
		refusal string
	}{{old, "started by an older release"}, {n, "build the template again"}} {
		id := c.starter.start("old:1", flags...).ID
		assertEqual(t, "ps", n.ok("sbxpull", "ps", "-q").stdout, id+"\n")
		assertEqual(t, "its secret", n.sh(id, "echo x >>/state/file; cat /run/secrets/key"), "opensesame")
		n.ok("sbxpull", "cp", id+":/tmp/warmed", t.TempDir())
		n.fails(c.refusal, "sbxpull", "exec", "-d", id, "--", "true")
		n.fails(c.refusal, "sbxpull", "pause", id)
		n.ok("sbxpull", "stop", id)
	}
	assertEqual(t, "the volume", old.ok("sbxpull", "run", "old:1", "--state", "v", "--", "cat", "/state/file").stdout, "x\nx\n")
	id := n.start(busybox.ref(t)).ID
	n.typeInto(id, "hello")
	assertEqual(t, "a new snapshot on an old host", old.id("run", n.id("snapshot", id), "--", "sh", "-c", readTyped), "hello")
}
