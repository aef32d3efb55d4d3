package e2e

import (
	"archive/tar"
	"errors"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestCopy(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	id := n.start(busybox.ref(t)).ID
	big := strings.Repeat("0123456789", 70_000)
	src := writeTree(t, map[string]string{"tree/run": "#!/bin/sh\necho ran\n", "tree/a b/big": big, "tree/empty": ""})
	if err := os.Symlink("a b/big", src+"/tree/link"); err != nil {
		t.Fatal(err)
	}

	n.ok("sbxpull", "cp", src+"/tree", id+":/tmp")
	n.ok("sbxpull", "cp", src+"/tree", id+":renamed")
	n.ok("sbxpull", "cp", src+"/tree/.", id+":contents")
	n.ok("sbxpull", "cp", src+"/tree/run", id+":new/dir/")
	got := n.sh(id, `/tmp/tree/run; renamed/run; contents/run; new/dir/run; wc -c <renamed/link; stat -c %U new renamed/a\ b/big; ln renamed/run renamed/twin`)
	assertEqual(t, "in the guest", got, "ran\nran\nran\nran\n700000\nuser\nuser")

	out := t.TempDir()
	n.ok("sbxpull", "cp", id+":renamed", out)
	n.ok("sbxpull", "cp", id+":/tmp/tree/.", out+"/contents")
	n.ok("sbxpull", "cp", id+":/tmp/warmed", out+"/one")
	assertEqual(t, "through a link", readFile(t, out+"/renamed/link") == big, true)
	assertEqual(t, "a hard link", readFile(t, out+"/renamed/twin"), readFile(t, out+"/contents/run"))
	assertEqual(t, "one file", readFile(t, out+"/one"), "warm\n")

	n.fails("no such file", "sbxpull", "cp", id+":/missing", out+"/one")
	assertEqual(t, "after a failed copy", readFile(t, out+"/one"), "warm\n")
	n.fails("no such file", "sbxpull", "cp", src+"/missing", id+":/tmp")
}

func TestProjectIsReadOnly(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	outside := writeTree(t, map[string]string{"private": "outside", "p/main.go": "package main", "p/.env": "key", "p/.sbxignore": ".env\r\n"})
	dir := outside + "/p"
	if err := errors.Join(os.Symlink("../private", dir+"/up"), os.Symlink(outside+"/private", dir+"/abs")); err != nil {
		t.Fatal(err)
	}
	id := n.start(ref, "--project", dir).ID
	assertEqual(t, "seen", n.sh(id, `cd /project; cat main.go; test ! -e .env -a ! -e up -a ! -e abs`), "package main")
	got := n.sh(id, `for attempt in "touch /project/x" "mount -o remount,rw /project && touch /project/x" \
		"blockdev --setrw /dev/vdc; dd if=/dev/zero of=/dev/vdc bs=4k count=1 conv=fsync" \
		"blockdev --setrw /dev/vda; dd if=/dev/zero of=/dev/vda bs=4k count=1 conv=fsync"
		do sh -c "$attempt" 2>/dev/null && echo "wrote: $attempt"; done; echo tried`, "-u", "root")
	assertEqual(t, "as root", got, "tried")
	assertEqual(t, "in the next sandbox", n.ok("sbxpull", "run", ref, "--project", dir, "--", "ls", "/project").stdout, "abs\nmain.go\nup\n")

	n.fails("--allow-home", "sbxpull", "start", ref, "--project", "/")
	n.fails("--project-rw", "sbxpull", "changes", id)
}

func TestProjectChanges(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	project := writeTree(t, map[string]string{"edit": "old", "gone": "x", "same": "x", "dir/a": "x", "dir/b": "x", "deep/keep": "x"})
	id := n.start(busybox.ref(t), "--project", project, "--project-rw").ID
	n.sh(id, `cd /project; echo new >edit; rm -r gone dir; mkdir dir; echo >dir/b; echo >"deep/two
lines"; ln -s /etc/passwd link`)

	assertEqual(t, "list", n.ok("sbxpull", "changes", id).stdout, "A \"deep/two\\nlines\"\nD dir/a\nM dir/b\nM edit\nD gone\nA link\n")
	files := map[string]string{}
	for r := tar.NewReader(strings.NewReader(n.ok("sbxpull", "changes", id, "--tar", "-").stdout)); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		content, readErr := io.ReadAll(r)
		if err = errors.Join(err, readErr); err != nil {
			t.Fatal(err)
		}
		files[header.Name] = header.Linkname + string(content)
	}
	_, deleted := files[".wh.gone"]
	assertEqual(t, "deletion in the tar", deleted, true)
	assertEqual(t, "contents in the tar", files["edit"]+files["link"], "new\n/etc/passwd")
	assertEqual(t, "on the host", readFile(t, project+"/edit"), "old")
}

func TestStateVolume(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	first := n.start(ref, "--state", "alpha", "--state-size", "128MiB").ID
	n.sh(first, `echo alphas-own-words >/state/note`) // only the stop flushes it
	_, err := n.host().Start(t.Context(), ref, host.StartOptions{State: "alpha"})
	assertIs(t, err, host.ErrVolumeInUse)
	n.fails("in use", "sbxpull", "state", "rm", "alpha")
	n.ok("sbxpull", "stop", first)

	other := n.start(ref, "--state", "beta", "--state-size", "16MiB").ID
	got := n.sh(other, `echo betas-own-words >/state/note; sync; head -c 16777216 /dev/vdd | tr -d '\0' | grep -oE '(alpha|beta)s-own-words' | sort -u`, "-u", "root")
	assertEqual(t, "the raw drive, as root", got, "betas-own-words")
	n.ok("sbxpull", "stop", other)

	for how, end := range map[string]func(*host.Sandbox) error{
		"ttl":    func(s *host.Sandbox) error { return s.SetTTL(t.Context(), time.Millisecond) },
		"signal": func(s *host.Sandbox) error { return syscall.Kill(s.Info().PID, syscall.SIGTERM) },
	} {
		s := must1(n.host().Start(t.Context(), ref, host.StartOptions{State: "beta"}))(t)
		n.sh(s.ID(), "echo unsynced >/state/"+how)
		_ = end(s) // it may be gone before it answers
		_ = s.Wait(t.Context())
	}
	assertEqual(t, "after other ends", n.ok("sbxpull", "run", ref, "--state", "beta", "--", "cat", "/state/ttl", "/state/signal").stdout, "unsynced\nunsynced\n")

	// Killed in the middle of writing, it is whole, with all that was synced.
	second := n.start(ref, "--state", "alpha")
	n.sh(second.ID, `cd /state; cp note synced; sync; (i=0; while :; do i=$((i+1)); echo $i >f; mv f f$((i % 9)); sync f$((i % 9)); done) & until [ -e f5 ]; do sleep 0.2; done`)
	if err := syscall.Kill(second.PID, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the VMM has ended", func() bool { return len(processesIn(n.dirs.Volumes())) == 0 })
	assertEqual(t, "after a kill", n.ok("sbxpull", "run", ref, "--state", "alpha", "--", "sh", "-c", "cat /state/note /state/synced; stat -c %U /state").stdout,
		"alphas-own-words\nalphas-own-words\nuser\n")
	alpha, err := volume.Open(n.dirs.Volumes(), "alpha", 0)
	if err != nil {
		t.Fatal(err)
	}
	testimage.Fsck(t, alpha.Path)
	_ = alpha.Lock.Close()

	assertContains(t, n.ok("sbxpull", "state", "ls").stdout, "alpha", "beta")

	// No command runs without a volume that it asked for.
	if err := os.WriteFile(alpha.Path, make([]byte, 16<<20), 0o600); err != nil {
		t.Fatal(err)
	}
	assertEqual(t, "output", n.fails("on /state", "sbxpull", "run", ref, "--state", "alpha", "--", "echo", "ran").stdout, "")
	n.ok("sbxpull", "state", "rm", "alpha")
	assertEqual(t, "removed", strings.Contains(n.ok("sbxpull", "state", "ls").stdout, "alpha"), false)
}
