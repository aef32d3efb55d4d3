package e2e

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

// aclFor1000 lets user 1000 read, beside the owner.
const aclFor1000 = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xe8\x03\x00\x00" +
	"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

// hugeFileLayer has a file of 4 GiB and 4 bytes, all a hole but for its end.
func hugeFileLayer(t *testing.T) testimage.Layer {
	cmd := exec.Command("sh", "-ec", `truncate -s 4G huge; echo end >>huge; "$0" --sparse -cf - huge`, testimage.Tool(t, "tar"))
	cmd.Dir = t.TempDir()
	layer, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	return layer
}

// The disk that `sbxbuild rootfs` writes is attached as a state volume, so that
// a real kernel reads its hard cases, and then fills it.
func TestAGuestMountsAConvertedImage(t *testing.T) {
	t.Parallel()
	skipInLab(t, "the image is large, and the VMM plays no part")
	n, ref := newNode(t), busybox.ref(t)
	striped := strings.Repeat(strings.Repeat("x", 4096)+strings.Repeat("\x00", 4096), 400)
	longName, longTarget := strings.Repeat("é", 120), strings.Repeat("t", 200)
	entries := []testimage.Entry{
		testimage.File("su", "x").WithMode(0o4755).WithOwner(70001, 4_000_000_000).WithTime(time.Unix(5_000_000_000, 0)),
		testimage.HardLink("twin", "su"), testimage.Symlink("long", longTarget), testimage.File("striped", striped),
		testimage.Special("nvme", tar.TypeBlock, 259, 70000),
		testimage.File("acl", "granted\n").WithMode(0o640).WithXattr("system.posix_acl_access", aclFor1000),
		testimage.File("acl-in-block", "granted\n").WithMode(0o640).WithXattr("user.pad", strings.Repeat("p", 60)).WithXattr("system.posix_acl_access", aclFor1000),
	}
	for i := range 100_000 {
		entries = append(entries, testimage.File(fmt.Sprint("many/", i), ""))
	}
	for i := range 9000 { // enough for a second level of index
		entries = append(entries, testimage.File(fmt.Sprint("wide/", longName, i), ""))
	}
	image := testimage.Layout(t, testimage.Options{}, testimage.Tar(t, entries...), hugeFileLayer(t))
	disk := filepath.Join(n.dirs.Volumes(), "disk.v1.ext4")
	if err := os.MkdirAll(n.dirs.Volumes(), 0o700); err != nil {
		t.Fatal(err)
	}
	n.ok("sbxbuild", "rootfs", image, "-o", disk, "--free", "200MiB")
	testimage.Fsck(t, disk)

	id := n.start(ref, "--state", "disk").ID
	assertEqual(t, "ACLs, as user 1000", n.sh(id, "cat /state/acl /state/acl-in-block"), "granted\ngranted")
	for _, c := range [][2]string{
		{`stat -c '%a %u %g %h %Y' twin`, "4755 70001 4000000000 2 5000000000"},
		{`stat -c '%F %t %T' nvme; readlink long`, "block special file 103 11170\n" + longTarget},
		{`stat -c %s huge; dd if=huge bs=4096 skip=1048576 2>/dev/null`, "4294967300\nend"},
		{`sha256sum <striped`, fmt.Sprintf("%x  -", sha256.Sum256([]byte(striped)))},
		{`for i in $(seq 0 499 99999); do test -f many/$i; test ! -e many/x$i; done; echo found`, "found"},
		{`for i in $(seq 0 97 8999); do test -f wide/` + longName + `$i; done; echo found`, "found"},
		{`fallocate -l 198M filler; head -c 2097152 /dev/zero | tr '\0' w >written; sync; rm filler; sync; wc -c <written`, "2097152"},
		{`for i in $(seq 100); do : >many/new$i; mkdir wide/new$i; done; rm many/7; ls many/new9`, "many/new9"},
		{`dmesg | grep -i 'ext4.*\(error\|warning\)' || echo quiet`, "quiet"},
	} {
		assertEqual(t, c[0], n.sh(id, "cd /state; "+c[0], "-u", "root"), c[1])
	}
	n.ok("sbxpull", "stop", id)

	// A stop flushes the journal, and need not empty it.
	if out, err := exec.Command(testimage.Tool(t, "e2fsck"), "-p", "-E", "journal_only", disk).CombinedOutput(); err != nil {
		t.Fatalf("replaying the journal: %v\n%s", err, out)
	}
	testimage.Fsck(t, disk)
	assertEqual(t, "what the guest wrote", testimage.Debugfs(t, disk, "cat /written") == strings.Repeat("w", 2<<20), true)
}
