package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

func needRoot(t *testing.T, why string) {
	if os.Geteuid() != 0 {
		t.Skip("it takes root to " + why)
	}
}

// Run by any other user, the whole suite shows this.
func TestAnOrdinaryUserConvertsAndStartsLazily(t *testing.T) {
	t.Parallel()
	needRoot(t, "become another user")
	if inLab { // whose devices are its own
		fatal.If(t, errors.Join(os.Chmod("/dev/kvm", 0o666), os.Chmod("/dev/fuse", 0o666)))
	}
	const nobody = 65534
	dir := must1(os.MkdirTemp("", "sbx-user-"))(t)
	defer os.RemoveAll(dir)
	n, ref := newNode(t), "file://"+dir+"/cold:latest"
	n.ok("sbxbuild", "copy", coldData.ref(t), ref)
	layout := strings.Split(busyboxImage(t), ":")[1]
	// Copies, since the store's blobs are hard links.
	fatal.If(t, exec.Command("sh", "-ec", `cp -r "$2/cold" "$2/copy"; rm -r "$2/cold"; mv "$2/copy" "$2/cold"
		cp -r "$3" "$2/image"; cp "$1"/sbxbuild "$1"/sbxpull "$2"; chown -R 65534:65534 "$2"`, "sh", binDir, dir, layout).Run())
	asNobody := func(tool string, args ...string) result {
		cmd := n.command(tool, args...)
		cmd.Path, cmd.Dir, cmd.Env = filepath.Join(dir, tool), dir, append(cmd.Env, "SBX_HOME="+dir+"/home", "HOME="+dir)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		r := n.finish(cmd)
		if r.code != 0 {
			t.Fatalf("%s %q: %+v", tool, args, r)
		}
		return r
	}

	asNobody("sbxbuild", "rootfs", "oci:image", "-o", "disk", "--free", "16MiB")
	testimage.Fsck(t, dir+"/disk")
	assertContains(t, testimage.Debugfs(t, dir+"/disk", "stat /bin/busybox"), "User:     0")
	r := asNobody("sbxpull", "run", "--lazy", ref, "--", "/bin/sh", "-c", readColdData)
	assertContains(t, r.stdout, "OK")
	if strings.Contains(r.stderr, "needs FUSE") && inLab { // other machines may keep it from users
		t.Error(r.stderr)
	}
	id := strings.TrimSpace(asNobody("sbxpull", "start", ref).stdout)
	asNobody("sbxpull", "exec", id, "--", "/bin/sh", "-c", "echo kept >/dev/shm/file")
	var listed []host.SandboxInfo
	fatal.If(t, json.Unmarshal([]byte(asNobody("sbxpull", "--json", "ps").stdout), &listed))
	assertRanked(t, listed[0])
	fork := strings.TrimSpace(asNobody("sbxpull", "fork", id).stdout)
	asNobody("sbxpull", "pause", fork, "-t", "paused:1")
	asNobody("sbxpull", "resume", fork)
	assertEqual(t, "a fork that was paused", asNobody("sbxpull", "exec", fork, "--", "cat", "/dev/shm/file").stdout, "kept\n")
	asNobody("sbxpull", "stop", id, fork)
	eventually(t, "its processes have ended", func() bool { return len(processesIn(dir)) == 0 })
}

func TestWithoutFUSE(t *testing.T) {
	t.Parallel()
	needRoot(t, "hide /dev/fuse")
	skipInLab(t, "it costs a boot, and does not depend on the VMM")
	n := newNode(t)
	withoutFUSE := func(tool string, args ...string) result {
		cmd := n.command(tool, args...)
		cmd.Args = append([]string{"sh", "-ec", `[ ! -e /dev/fuse ] || mount --bind /dev/null /dev/fuse; exec "$@"`, "sh"}, cmd.Args...)
		cmd.Path, cmd.SysProcAttr = "/bin/sh", &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		r := n.finish(cmd)
		if r.code != 0 {
			t.Fatalf("%s %q: %+v", tool, args, r)
		}
		return r
	}
	built := withoutFUSE("sbxbuild", buildArgs(smallRecipe(t, busyboxImage(t), "check: echo checked", nil))...)
	assertContains(t, built.stderr, "hot set", "FUSE", "check | checked")
	r := withoutFUSE("sbxpull", "run", "--lazy", coldData.ref(t), "--", "/bin/sh", "-c", readColdData)
	assertContains(t, r.stderr+r.stdout, "lazy start needs FUSE", "OK")
}
