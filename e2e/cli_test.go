package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

func TestCommandsThatNeedNoGuest(t *testing.T) {
	t.Parallel()
	n, dir := newNode(t), t.TempDir()+"/browser"
	n.ok("sbxbuild", "init", "--example", "chromium", dir)
	n.ok("sbxbuild", "lint", dir)
	n.fails("exists", "sbxbuild", "init", "--example", "terminal", dir)
	for _, tool := range []string{"sbxbuild", "sbxpull"} {
		assertContains(t, n.ok(tool, "completion", "bash").stdout, "__start_"+tool)
		assertContains(t, n.ok(tool, "__complete", "doc").stdout, "doctor")
		assertContains(t, strings.ToLower(n.ok(tool, "doctor").stdout), vmmName())
	}
	assertEqual(t, "a malformed reference", n.fails("Upper", "sbxpull", "pull", "Upper:x").code, cli.ExitInvalid)
}

func TestSyncWithItsStoreGone(t *testing.T) {
	t.Parallel()
	n, store := newNode(t), t.TempDir()
	n.ok("sbxbuild", "copy", busybox.ref(t), "file://"+store+"/app:v")
	list := writeTree(t, map[string]string{"wanted.yaml": "- file://" + store + "/app:v"}) + "/wanted.yaml"
	n.ok("sbxpull", "sync", "-f", list, "--strict", "--deadline", "5m")
	removeAll(t, store)
	assertContains(t, n.ok("sbxpull", "sync", "-f", list).stderr, "may be out of date")
	n.fails("may be out of date", "sbxpull", "sync", "-f", list, "--strict")
}

func TestNohupOutlastsAHangup(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	cmd := n.command("sbxpull", "run", busybox.ref(t), "--", "sh", "-c", "echo -n a; read line; echo -n $line")
	cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `trap '' HUP; exec "$@"`, "sh"}, cmd.Args...)
	input, output, word := must1(cmd.StdinPipe())(t), must1(cmd.StdoutPipe())(t), make([]byte, 1)
	fatal.If(t, cmd.Start())
	must1(output.Read(word))(t)
	fatal.If(t, cmd.Process.Signal(syscall.SIGHUP))
	must1(input.Write([]byte("b\n")))(t)
	must1(output.Read(word))(t)
	fatal.If(t, cmd.Wait())
	assertEqual(t, "its last word", string(word), "b")
}

func TestAnAuditLogThatCannotBeWrittenFailsTheStart(t *testing.T) {
	t.Parallel()
	file := t.TempDir() + "/file"
	fatal.If(t, os.WriteFile(file, nil, 0o600))
	newNode(t).fails("opening the audit log", "sbxpull", "start", busybox.ref(t), "--audit-log", file+"/log")
}
