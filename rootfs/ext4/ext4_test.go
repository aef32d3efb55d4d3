package ext4_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

type children = map[string]*ext4.Node

func dir(c children) *ext4.Node { return &ext4.Node{Mode: fs.ModeDir | 0o755, Children: c} }

func file(w *ext4.Writer, data []byte) *ext4.Node {
	return &ext4.Node{Mode: 0o644, Content: fatal.Must(w.Store(bytes.NewReader(data), int64(len(data))))}
}

func random(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(data)
	return data
}

func newWriter(t *testing.T, opts ext4.Options) (*ext4.Writer, string) {
	f := fatal.Must(os.Create(filepath.Join(t.TempDir(), "fs")))
	t.Cleanup(func() { f.Close() })
	return fatal.Must(ext4.NewWriter(f, opts)), f.Name()
}

// write returns a filesystem that has passed e2fsck and, if it is read-only, checkReopen.
func write(t *testing.T, opts ext4.Options, build func(*ext4.Writer) children) string {
	t.Helper()
	w, path := newWriter(t, opts)
	size, err := w.Finish(dir(build(w)))
	if err != nil || size != fatal.Must(os.Stat(path)).Size() {
		t.Fatalf("Finish = %d, %v", size, err)
	}
	testimage.Fsck(t, path)
	if opts == (ext4.Options{}) {
		checkReopen(t, path)
	}
	return path
}

// expect matches a debugfs command's output, with its spaces squeezed, against patterns.
func expect(t *testing.T, path, command string, patterns ...string) {
	t.Helper()
	out := strings.Join(strings.Fields(testimage.Debugfs(t, path, command)), " ")
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(out) {
			t.Errorf("%s: no %q in %.1500s", command, pattern, out)
		}
	}
}

func statistic(t *testing.T, path, name string) int64 {
	match := regexp.MustCompile(`(?m)^` + name + `: +(\d+)`).FindStringSubmatch(testimage.Debugfs(t, path, "stats -h"))
	return fatal.Must(strconv.ParseInt(match[1], 10, 64))
}

func occupied(path string) (total int64) {
	f := fatal.Must(os.Open(path))
	defer f.Close()
	for r, err := range sparse.Data(f) {
		total += fatal.Must(r, err).Length
	}
	return total
}

func TestEmpty(t *testing.T) {
	for _, size := range []int64{ext4.MinSize, 100<<20 + 1, 128 << 20, 128<<20 + 4096, 8 << 30, 300 << 30} {
		for _, journal := range []bool{false, true} {
			t.Run(fmt.Sprint(size, journal), func(t *testing.T) {
				path := filepath.Join(t.TempDir(), "fs")
				if err := ext4.WriteEmpty(path, ext4.EmptyOptions{Size: size, Journal: journal, UID: 70001, GID: 5}); err != nil {
					t.Fatal(err)
				}
				testimage.Fsck(t, path)
				expect(t, path, "stat /", "User: 70001 Group: 5 ")
				stats := testimage.Debugfs(t, path, "stats -h")
				if strings.Contains(stats, "has_journal") != journal || !strings.Contains(stats, "ext_attr") {
					t.Errorf("features:\n%s", stats)
				}
				if got := fatal.Must(os.Stat(path)).Size(); got < size || got >= size+4096 {
					t.Errorf("the file has %d bytes", got)
				}
				// A guest would fill the inode table of any other group with zeros.
				groups := string(fatal.Must(exec.Command(testimage.Tool(t, "dumpe2fs"), path).Output()))
				if strings.Count(groups, "ITABLE_ZEROED") != strings.Count(groups, "\nGroup ") {
					t.Errorf("a group is left for the guest to initialise:\n%.3000s", groups)
				}
				if got := occupied(path); size <= 8<<30 && got > 48<<10 {
					t.Errorf("it occupies %d bytes", got)
				}
			})
		}
	}
	for _, size := range []int64{-1, 0, ext4.MinSize - 1, ext4.MaxSize + 1} {
		if err := ext4.WriteEmpty(filepath.Join(t.TempDir(), "fs"), ext4.EmptyOptions{Size: size}); err == nil {
			t.Errorf("size %d passed", size)
		}
	}
}

func TestFreeSpace(t *testing.T) {
	for _, free := range []int64{1, 1 << 20, 120 << 20, 20 << 30} {
		path := write(t, ext4.Options{Free: free, Journal: true}, func(w *ext4.Writer) children {
			return children{"f": file(w, random(1<<20))}
		})
		if got := statistic(t, path, "Free blocks") * 4096; got < free || got > free+free/20+1<<20 {
			t.Errorf("asked for %d free bytes and got %d", free, got)
		}
		if got := statistic(t, path, "Free inodes"); got < max(free/16384, 1) {
			t.Errorf("%d free bytes came with %d inodes", free, got)
		}
	}
}

func TestResize2fsGrowsIt(t *testing.T) {
	data := random(300_000)
	path := write(t, ext4.Options{Free: 200 << 20, Journal: true}, func(w *ext4.Writer) children {
		return children{"f": file(w, data)}
	})
	if out, err := exec.Command(testimage.Tool(t, "resize2fs"), path, "2G").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	testimage.Fsck(t, path)
	if statistic(t, path, "Block count") != 2<<30/4096 || testimage.Debugfs(t, path, "cat /f") != string(data) {
		t.Error("wrong size or content")
	}
}

func TestContents(t *testing.T) {
	// Enough extents for two levels of index above them.
	striped := random(2 * 1400 * 4096)
	for i := 0; i < len(striped); i += 8192 {
		clear(striped[i : i+4096])
	}
	want := map[string][]byte{
		"empty": {}, "one": {1}, "block": random(4096), "more": random(4097), "chunks": random(3<<20 + 17),
		"zeros": make([]byte, 1<<20+1), "five": striped[:10*4096], "striped": striped,
	}
	path := write(t, ext4.Options{}, func(w *ext4.Writer) children {
		files := children{}
		for name, data := range want {
			files[name] = file(w, data)
			if !bytes.Equal(fatal.Must(io.ReadAll(fatal.Must(w.Open(files[name].Content)))), data) {
				t.Errorf("%s reads back wrong before Finish", name)
			}
		}
		return files
	})
	for name, data := range want {
		if testimage.Debugfs(t, path, "cat /"+name) != string(data) {
			t.Errorf("%s differs", name)
		}
	}
	expect(t, path, "stat /zeros", "Blockcount: 0 ")
	expect(t, path, "stat /striped", "ETB1")
	if at := bytes.Index(fatal.Must(os.ReadFile(path)), want["more"][:64]); at%4096 != 0 {
		t.Errorf("a file starts at %d", at)
	}
}

type filler byte

func (f filler) Read(p []byte) (int, error) {
	if clear(p); f != 0 {
		for i := 0; i < len(p); i += 4096 {
			p[i] = byte(f)
		}
	}
	return len(p), nil
}

func TestFileLongerThanOneExtent(t *testing.T) {
	path := write(t, ext4.Options{}, func(w *ext4.Writer) children {
		return children{"f": {Mode: 0o644, Content: fatal.Must(w.Store(filler(1), 129<<20))}}
	})
	expect(t, path, "stat /f", `\(0-32767\):\d+-\d+, \(32768-33023\)`)
}

func TestDiscardedContentLeavesNothing(t *testing.T) {
	secret := bytes.Repeat([]byte("hunter2 "), 1<<17)
	path := write(t, ext4.Options{}, func(w *ext4.Writer) children {
		first, kept, last := file(w, secret), file(w, []byte("kept")), file(w, secret)
		_, cut := w.Store(bytes.NewReader(secret), 2<<20)
		if err := errors.Join(w.Discard(first.Content), w.Discard(last.Content)); err != nil || !errors.Is(cut, io.ErrUnexpectedEOF) {
			t.Fatal(err, cut)
		}
		return children{"kept": kept, "new": file(w, random(900<<10))}
	})
	if data := fatal.Must(os.ReadFile(path)); bytes.Contains(data, []byte("hunter2")) || len(data) > 1200<<10 {
		t.Errorf("its bytes or its space are still there: the filesystem has %d bytes", len(data))
	}
}

// e2fsck checks the index against its own hash of every name.
func TestLargeDirectories(t *testing.T) {
	for name, c := range map[string]struct {
		count  int
		format string
		levels string
	}{
		"two blocks":  {300, "file-é%d", "0"},
		"100000":      {100_000, "entry-%d", "0"},
		"long names":  {9000, strings.Repeat("ÿ", 120) + "%015d", "1"},
		"hash rounds": {250, "%0[1]*[1]d", "0"},
	} {
		t.Run(name, func(t *testing.T) {
			entries := children{}
			for i := range c.count {
				entries[fmt.Sprintf(c.format, i+1)] = &ext4.Node{Mode: 0o644}
			}
			path := write(t, ext4.Options{}, func(*ext4.Writer) children { return children{"d": dir(entries)} })
			expect(t, path, "stat /d", "Flags: 0x81000")
			if c.count < 10_000 {
				expect(t, path, "htree /d", "Indirect levels: "+c.levels)
			}
			if size := fatal.Must(os.Stat(path)).Size(); size > 1<<20+int64(c.count)*600 {
				t.Errorf("%d empty files take %d bytes", c.count, size)
			}
		})
	}
}

func TestDates(t *testing.T) {
	for date, want := range map[string]string{
		"1960-01-02T03:04:05Z": "Jan 2 03:04:05 1960", "2038-01-19T03:14:08Z": "Jan 19 03:14:08 2038",
		"2200-05-06T07:08:09.000000005Z": ":0000001[0-9] .* May 6 07:08:09 2200", "1800-01-01T00:00:00Z": " 1901",
	} {
		path := write(t, ext4.Options{}, func(*ext4.Writer) children {
			return children{"f": {ModTime: fatal.Must(time.Parse(time.RFC3339, date))}}
		})
		expect(t, path, "stat /f", "mtime: [^m]*"+want)
	}
}

func TestSpecialFiles(t *testing.T) {
	short, long := strings.Repeat("s", 59), strings.Repeat("l", 60)
	acl := "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xe8\x03\x00\x00" +
		"\x04\x00\x04\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
	big := map[string]string{"user.big": strings.Repeat("v", 3000), "user.é": "1", "user.empty": "", "trusted.a": "b", "security.z": "y"}
	path := write(t, ext4.Options{}, func(w *ext4.Writer) children {
		linked := file(w, []byte("x"))
		return children{
			"a": linked, "d": dir(children{"b": linked}),
			"short":  {Mode: fs.ModeSymlink | 0o777, Target: short, Xattrs: map[string]string{"trusted.x": strings.Repeat("x", 200)}},
			"long":   {Mode: fs.ModeSymlink | 0o777, Target: long},
			"most":   {Mode: fs.ModeSymlink | 0o777, Target: strings.Repeat("m", ext4.MaxTarget)},
			"null":   {Mode: fs.ModeDevice | fs.ModeCharDevice, Major: 1, Minor: 3},
			"nvme":   {Mode: fs.ModeDevice, Major: 259, Minor: 70000},
			"socket": {Mode: fs.ModeSocket | fs.ModeSetgid | fs.ModeSticky | 0o640},
			"attrs":  {Xattrs: big},
			"acl":    {Mode: 0o640, Xattrs: map[string]string{"system.posix_acl_access": acl}},
		}
	})
	expect(t, path, "stat /d/b", "Links: 2 ")
	expect(t, path, "stat /short", `Fast link dest: "`+short+`"`)
	expect(t, path, "cat /long", "^"+long+"$")
	expect(t, path, "stat /null", "character special", "number: 01:03")
	expect(t, path, "stat /nvme", "block special", "number: 259:70000")
	expect(t, path, "stat /socket", "socket Mode: 03640")
	expect(t, path, "ea_list /attrs", `user.big \(3000\)`, `user.empty \(0\)`, `trusted.a \(1\) = "b"`, `security.z \(1\) = "y"`)
	expect(t, path, "ea_get -x /acl system.posix_acl_access", `\(44\) = 02 00 00 00 01 00 06 00 .* 02 00 04 00 e8 03 00 00 04 00`)
}

func TestRefusals(t *testing.T) {
	shared, crowded, popular := dir(nil), children{}, &ext4.Node{}
	for i := range ext4.MaxLinks + 1 {
		crowded[strconv.Itoa(i)] = popular
	}
	for want, tree := range map[string]children{
		`"/a/b": not a file name`: {"a/b": {}},
		"1 to 255 bytes":          {strings.Repeat("n", 256): {}},
		"two names":               {"a": shared, "b": shared},
		"hard links":              crowded,
		"target":                  {"l": {Mode: fs.ModeSymlink}},
		"device number":           {"d": {Mode: fs.ModeDevice, Major: 4096}},
		"no file type":            {"i": {Mode: fs.ModeIrregular}},
		"ext4 holds":              {"x": {Xattrs: map[string]string{"user.x": strings.Repeat("x", 4096)}}},
		"com.apple.x":             {"x": {Xattrs: map[string]string{"com.apple.x": ""}}},
		"not a POSIX ACL":         {"x": {Xattrs: map[string]string{"system.posix_acl_access": "rwx"}}},
	} {
		w, _ := newWriter(t, ext4.Options{})
		if _, err := w.Finish(dir(tree)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
