package rootfs_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/klauspost/compress/zstd"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs"
)

type entries = []testimage.Entry

var (
	file, dir, symlink, hardLink = testimage.File, testimage.Dir, testimage.Symlink, testimage.HardLink

	marker = func(name string) testimage.Entry { return file(name, "") }
)

func stack(t testimage.Fataler, layers ...entries) []rootfs.Layer {
	var out []rootfs.Layer
	for _, layer := range layers {
		out = append(out, testimage.Tar(t, layer...))
	}
	return out
}

// disk is a filesystem that has passed e2fsck.
type disk struct {
	*rootfs.Result
	t        *testing.T
	path     string
	warnings []string
}

func convert(t *testing.T, layers ...rootfs.Layer) *disk {
	t.Helper()
	d := &disk{t: t, path: filepath.Join(t.TempDir(), "rootfs.ext4")}
	var err error
	d.Result, err = rootfs.Write(t.Context(), d.path, layers, rootfs.Options{Inventory: true, Warn: func(w string) { d.warnings = append(d.warnings, w) }})
	if err != nil {
		t.Fatal(err)
	}
	testimage.Fsck(t, d.path)
	return d
}

// expect looks in a debugfs command's output, with its spaces squeezed.
func (d *disk) expect(command string, wants ...string) {
	d.t.Helper()
	out := strings.Join(strings.Fields(testimage.Debugfs(d.t, d.path, command)), " ") + " "
	for _, want := range wants {
		if !strings.Contains(out, want) {
			d.t.Errorf("%s: no %q in %s", command, want, out)
		}
	}
}

// expectPaths compares the names in the ext4 itself.
func (d *disk) expectPaths(want string) {
	d.t.Helper()
	out := d.t.TempDir()
	testimage.Debugfs(d.t, d.path, "rdump / "+out)
	var got []string
	err := fs.WalkDir(os.DirFS(out), ".", func(name string, _ fs.DirEntry, err error) error {
		got = append(got, name)
		return err
	})
	if diff := cmp.Diff(strings.Fields(". "+want), got); diff != "" || err != nil {
		d.t.Errorf("paths (-want +got): %v\n%s", err, diff)
	}
}

func TestWhiteouts(t *testing.T) {
	old := entries{file("srv/kit/old/a", "1")}
	added, opaque := file("srv/kit/new", "2"), marker("srv/kit/.wh..wh..opq")
	const onlyNew = "srv srv/kit srv/kit/new"
	for name, c := range map[string]struct {
		layers []entries
		want   string
	}{
		"opaque last":           {[]entries{old, {added, opaque}}, onlyNew},
		"opaque first":          {[]entries{old, {opaque, added}}, onlyNew},
		"opaque in one layer":   {[]entries{{added, opaque}}, onlyNew},
		"opaque is deep":        {[]entries{old, {file("srv/kit/old/b", ""), opaque}}, "srv srv/kit srv/kit/old srv/kit/old/b"},
		"opaque root":           {[]entries{old, {file("x", ""), marker(".wh..wh..opq")}}, "x"},
		"directory":             {[]entries{old, {marker("srv/.wh.kit")}}, "srv"},
		"spares its own layer":  {[]entries{old, {added, marker("srv/.wh.kit")}}, onlyNew},
		"of nothing":            {[]entries{old, {marker("no/.wh.such"), marker("srv/.wh."), marker("srv/kit/.wh...")}}, "srv srv/kit srv/kit/old srv/kit/old/a"},
		"through a symlink":     {[]entries{old, {symlink("l", "/srv")}, {marker("l/.wh.kit")}}, "l srv"},
		"of a symlink":          {[]entries{{dir("d"), file("d/f", ""), symlink("l", "d")}, {marker(".wh.l")}}, "d d/f"},
		"AUFS's own files":      {[]entries{{marker(".wh..wh.aufs"), dir(".wh..wh.plnk"), file(".wh..wh.plnk/1.2", "x")}}, ""},
		"file over a directory": {[]entries{old, {file("srv", "")}}, "srv"},
	} {
		t.Run(name, func(t *testing.T) { convert(t, stack(t, c.layers...)...).expectPaths(c.want) })
	}
}

func TestSymlinkTargetsAreKeptByteForByte(t *testing.T) {
	long := strings.Repeat("x/../", 40)
	d := convert(t, testimage.Tar(t, symlink("opt/cur", "/opt/v3"), symlink("usr/bin/t", "../../opt/v3/t"),
		symlink("dangling", "no//where/"), symlink("long", long)))
	d.expect("stat /opt/cur", `"/opt/v3"`)
	d.expect("stat /usr/bin/t", `"../../opt/v3/t"`)
	d.expect("stat /dangling", `"no//where/"`)
	if got := testimage.Debugfs(t, d.path, "cat /long"); got != long {
		t.Errorf("the long target is %q", got)
	}
}

func TestSymlinkedParents(t *testing.T) {
	base := entries{dir("usr"), dir("usr/sbin"), symlink("sbin", "usr/sbin")}
	a := convert(t, stack(t, base, entries{file("sbin/hello", "hi")})...)
	a.expectPaths("sbin usr usr/sbin usr/sbin/hello")
	a.expect("stat /sbin", "Type: symlink")

	b := convert(t, stack(t, base, entries{dir("sbin"), file("sbin/hello", "hi")})...)
	b.expectPaths("sbin sbin/hello usr usr/sbin")
	if len(a.warnings) != 0 || len(b.warnings) != 1 || !strings.Contains(b.warnings[0], `"/sbin"`) {
		t.Errorf("warnings: %q and %q", a.warnings, b.warnings)
	}

	convert(t, testimage.Tar(t, symlink("up", "../../.."), symlink("abs", "/etc"),
		file("up/a", ""), file("abs/b", ""), file("../../c", ""), file("/d", ""))).expectPaths("a abs c d etc etc/b up")
}

func TestOwnersModesAndTypes(t *testing.T) {
	capability := "\x01\x00\x00\x02\x00\x20\x00\x00" + strings.Repeat("\x00", 12)
	d := convert(t, testimage.Tar(t,
		dir(".").WithMode(0o700).WithOwner(1000, 1000),
		file("su", "x").WithMode(0o4755), file("shut", "x").WithMode(0),
		dir("ro").WithMode(0o555), file("ro/child", "x").WithOwner(70001, 4_000_000_000),
		testimage.Special("fifo", tar.TypeFifo, 0, 0), testimage.Special("null", tar.TypeChar, 1, 3), testimage.Special("sda", tar.TypeBlock, 8, 0),
		file("ping", "x").WithXattr("security.capability", capability).WithXattr("com.apple.provenance", "1").WithXattr("trusted.overlay.opaque", "y"),
		file("late", "x").WithTime(time.Date(2100, 3, 4, 5, 6, 7, 0, time.UTC)).WithXattr("com.apple.provenance", "1"),
		file("var/x/y.cfg", ""),
	))
	for _, implied := range []string{"/", "/var", "/var/x"} {
		d.expect("stat "+implied, "directory Mode: 0755 ", "User: 0 Group: 0 ")
	}
	d.expect("stat /su", "regular Mode: 04755 ", "User: 0 ")
	d.expect("stat /shut", "Mode: 0000 ")
	d.expect("stat /ro", "Mode: 0555 ")
	d.expect("stat /ro/child", "User: 70001 Group: -294967296 ") // debugfs prints ids as signed
	d.expect("stat /fifo", "Type: FIFO")
	d.expect("stat /null", "character special", "01:03")
	d.expect("stat /sda", "block special", "08:00")
	d.expect("stat /late", "Mar 4 05:06:07 2100")
	d.expect("ea_list /ping", "attributes: security.capability (20) = 01 00 00 02 00 20 00")
	if len(d.warnings) != 2 {
		t.Errorf("want a warning for each name of attribute left out: %q", d.warnings)
	}
}

func TestHardLinksAcrossLayers(t *testing.T) {
	d := convert(t, stack(t,
		entries{file("a", "first").WithOwner(7, 7), hardLink("b", "a"), file("solo", "alone"), hardLink("solo", "solo")},
		entries{hardLink("c", "/a"), file("a", "second"), symlink("l", "nowhere"), hardLink("m", "l")},
		entries{marker(".wh.b"), hardLink("d", "c")},
	)...)
	d.expectPaths("a c d l m solo")
	d.expect("stat /d", "Links: 2 ", "User: 7 ")
	d.expect("stat /m", "Links: 2 ", "symlink")
	for name, content := range map[string]string{"/a": "second", "/c": "first", "/solo": "alone"} {
		d.expect("cat "+name, content)
	}
}

func TestRemovedFilesLeaveNoBytes(t *testing.T) {
	secret := strings.Repeat("hunter2!", 3000)
	d := convert(t, stack(t,
		entries{file("hunter2", secret), file("replaced", secret), file("d/e/f", secret).WithXattr("user.k", "hunter2"),
			file("linked", secret), hardLink("link", "linked"), file("kept", "k")},
		entries{marker(".wh.hunter2"), file("replaced", "r"), marker("d/.wh..wh..opq"), marker(".wh.linked"), symlink("link", "x")},
	)...)
	if bytes.Contains(fatal.Must(os.ReadFile(d.path)), []byte("hunter2")) {
		t.Error("the filesystem still has the secret")
	}
}

func gzipped(layer []byte) testimage.Layer {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	fatal.Must(w.Write(layer))
	w.Close()
	return buf.Bytes()
}

func TestSameBytes(t *testing.T) {
	var lower, upper entries
	for i := range 500 {
		lower = append(lower, file(fmt.Sprintf("d%d/file-%d", i%2, i), strings.Repeat("x", i*30)).WithXattr("user.a", "1").WithXattr("user.b", "2"))
		upper = append(upper, file(fmt.Sprintf("var/x/%d.cfg", i), strings.Repeat("y", i*20)))
	}
	first, second := testimage.Tar(t, lower...), testimage.Tar(t, append(entries{marker(".wh.d0")}, upper...)...)
	want := fatal.Must(os.ReadFile(convert(t, first, second).path))

	time.Sleep(1100 * time.Millisecond) // so that a date from the clock would differ
	defer syscall.Umask(syscall.Umask(0o077))
	defer func(zone *time.Location) { time.Local = zone }(time.Local)
	time.Local = time.FixedZone("far", 13*3600)
	// zstd:chunked layers have skippable frames.
	framed := fatal.Must(zstd.NewWriter(nil)).EncodeAll(second, []byte("\x50\x2a\x4d\x18\x01\x00\x00\x00x"))
	twoMembers := append(gzipped(first[:1000]), gzipped(first[1000:])...)
	if !bytes.Equal(fatal.Must(os.ReadFile(convert(t, twoMembers, testimage.Layer{}, testimage.Layer(framed)).path)), want) {
		t.Error("the same files gave other bytes")
	}
}

func TestFileOver4GiB(t *testing.T) {
	const size = 4<<30 + 4096
	work := t.TempDir()
	f := fatal.Must(os.Create(filepath.Join(work, "big")))
	fatal.Must(f.WriteAt([]byte("the very end"), size-12))
	f.Close()
	if out, err := exec.Command(testimage.Tool(t, "tar"), "-C", work, "--sparse", "-cf", work+"/layer", "big").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	d := &disk{t: t, path: work + "/fs"}
	d.Result = fatal.Must(rootfs.Write(t.Context(), d.path, []rootfs.Layer{testimage.Layer(fatal.Must(os.ReadFile(work + "/layer")))}, rootfs.Options{}))
	testimage.Fsck(t, d.path)
	d.expect("stat /big", fmt.Sprintf("Size: %d ", int64(size)), "Blockcount: 8 ", "(1048576):")
	if d.Size > 1<<20 || !bytes.Contains(fatal.Must(os.ReadFile(d.path)), []byte("the very end")) {
		t.Errorf("a filesystem of %d bytes, or without the file's end", d.Size)
	}
}

func TestFreeSpaceMakesAnOrdinaryDisk(t *testing.T) {
	d := &disk{t: t, path: filepath.Join(t.TempDir(), "fs")}
	d.Result = fatal.Must(rootfs.Write(t.Context(), d.path, nil, rootfs.Options{Free: 64 << 20}))
	testimage.Fsck(t, d.path)
	d.expect("stats -h", "has_journal")
	d.expectPaths("lost+found")
	if d.Size < 64<<20 {
		t.Errorf("its size is %d", d.Size)
	}
}

func TestInventory(t *testing.T) {
	status := "Package: zsh\nStatus: install ok installed\nArchitecture: amd64\nVersion: 1:5.9-4\nDescription: a shell\n Version: 0\n .\n\n" +
		"Package: gone\nStatus: deinstall ok config-files\nVersion: 1\n\nPackage: bash\r\nArchitecture: all\r\nVersion: 5"
	d := convert(t, testimage.Tar(t, file("a/f", "x").WithOwner(1, 2), symlink("a-l", "a/f"),
		file("var/lib/dpkg/status", status), file("var/lib/dpkg/status.d/libc", "Package: libc\nVersion: 2\n")))
	wantFiles := []rootfs.File{
		{Path: "/a", Mode: fs.ModeDir | 0o755},
		{Path: "/a-l", Mode: fs.ModeSymlink | 0o777, Link: "a/f"},
		{Path: "/a/f", Mode: 0o644, UID: 1, GID: 2, Size: 1, Digest: fmt.Sprintf("sha256:%x", sha256.Sum256([]byte("x")))},
	}
	wantPackages := []rootfs.Package{{Name: "bash", Arch: "all", Version: "5"}, {Name: "libc", Version: "2"}, {Name: "zsh", Arch: "amd64", Version: "1:5.9-4"}}
	if diff := cmp.Diff(wantFiles, d.Files[:3]) + cmp.Diff(wantPackages, d.Packages); diff != "" {
		t.Error(diff)
	}
}

// strict refuses the names that fs.FS does, and a Tree on purpose does not.
type strict struct{ tree *rootfs.Tree }

func (s strict) Open(name string) (fs.File, error) {
	if !fs.ValidPath(name) {
		return nil, fs.ErrInvalid
	}
	return s.tree.Open(name)
}

func TestTree(t *testing.T) {
	spool := t.TempDir()
	holey := "head" + strings.Repeat("\x00", 9000) + "tail"
	tree := fatal.Must(rootfs.Load(t.Context(), spool, stack(t,
		entries{file("usr/bin/t", holey).WithOwner(5, 6).WithMode(0o4755).WithXattr("user.k", "v"), file("usr/empty", ""), file("old", "x")},
		entries{marker(".wh.old"), symlink("bin", "/../usr/bin"), hardLink("usr/same", "bin/t"), symlink("loop", "loop")},
	)))
	defer tree.Close()
	if err := fstest.TestFS(fatal.Must(fs.Sub(strict{tree}, "usr")), "bin/t", "empty", "same"); err != nil {
		t.Error(err)
	}
	if got := fatal.Must(fs.ReadFile(tree, "/bin/t")); string(got) != holey {
		t.Error("wrong content")
	}
	if fatal.Must(tree.Resolve("bin/t")) != "/usr/bin/t" || fatal.Must(tree.ReadLink("/bin")) != "/../usr/bin" || !fatal.Must(tree.Stat("bin")).IsDir() {
		t.Error("the symlink is wrong")
	}
	hdr := fatal.Must(tar.FileInfoHeader(fatal.Must(tree.Lstat("bin/t")), ""))
	if hdr.Uid != 5 || hdr.Gid != 6 || hdr.Mode != 0o4755 || hdr.PAXRecords["SCHILY.xattr.user.k"] != "v" {
		t.Errorf("header: %+v", hdr)
	}
	if tree.Identity("bin/t") != tree.Identity("usr/same") || tree.Identity("bin/t") == tree.Identity("usr/empty") || tree.Identity("old") != nil {
		t.Error("wrong identities")
	}
	for _, name := range []string{"old", "loop", "usr/empty/x"} {
		if _, err := tree.Open(name); err == nil {
			t.Errorf("opened %s", name)
		}
	}
	if left := fatal.Must(os.ReadDir(spool)); len(left) > 0 {
		t.Errorf("the spool has a name: %v", left)
	}
}
