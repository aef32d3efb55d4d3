package archive_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/sandbox/archive"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

type entries = []testimage.Entry

var file, dir, symlink, hardLink = testimage.File, testimage.Dir, testimage.Symlink, testimage.HardLink

func TestMain(m *testing.M) {
	syscall.Umask(0o022)
	m.Run()
}

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// survey describes all under root but the directory skip.
func survey(t *testing.T, root, skip string) map[string]string {
	t.Helper()
	all := map[string]string{}
	check(t, fs.WalkDir(os.DirFS(root), ".", func(name string, e fs.DirEntry, err error) error {
		if name == skip {
			return fs.SkipDir
		}
		if err != nil || name == "." {
			return err
		}
		info, err := e.Info()
		check(t, err)
		content, _ := os.Readlink(filepath.Join(root, name))
		if info.Mode().IsRegular() {
			data, err := os.ReadFile(filepath.Join(root, name))
			check(t, err)
			content = fmt.Sprintf("%s x%d", data, info.Sys().(*syscall.Stat_t).Nlink)
		}
		all[name] = strings.TrimSpace(fmt.Sprint(info.Mode(), " ", content))
		return nil
	}))
	return all
}

func reader(t *testing.T, members ...testimage.Entry) *bytes.Reader {
	return bytes.NewReader(testimage.Tar(t, members...))
}

func TestRoundTrip(t *testing.T) {
	source, dest, then := t.TempDir(), t.TempDir(), time.Unix(1e9, 0)
	check(t, os.MkdirAll(source+"/d/empty", 0o750), os.WriteFile(source+"/d/run", []byte("#!"), 0o755),
		os.Link(source+"/d/run", source+"/same"), os.Symlink("/nowhere", source+"/link"), os.Chtimes(source+"/d", then, then))
	want := survey(t, source, "")
	check(t, syscall.Mkfifo(source+"/fifo", 0o600), os.Symlink(source, dest+"/alias"))

	var buf bytes.Buffer
	check(t, archive.Pack(&buf, dest+"/alias", "top"), archive.Extract(&buf, dest+"/new", archive.Limits{}))
	if diff := cmp.Diff(want, survey(t, dest+"/new/top", "")); diff != "" {
		t.Error(diff)
	}
	if info, err := os.Stat(dest + "/new/top/d"); err != nil || !info.ModTime().Equal(then) {
		t.Errorf("the directory's date: %v, %v", info, err)
	}
	if err := archive.Pack(&buf, source+"/fifo", "fifo"); err == nil {
		t.Error("a FIFO was packed")
	}
}

func TestCopyPlacesAsCpDoes(t *testing.T) {
	source := t.TempDir() + "/source"
	check(t, os.WriteFile(source, []byte("new"), 0o644))
	for dest, want := range map[string]string{"": "f", "d": "d/f", "made/": "made/f", "other": "other", "old": "old"} {
		root := t.TempDir()
		var buf bytes.Buffer
		check(t, os.Mkdir(root+"/d", 0o755), os.WriteFile(root+"/old", []byte("old"), 0o600), archive.Pack(&buf, source, "f"))
		check(t, archive.Copy(&buf, "f", root+"/"+dest, archive.Limits{}))
		if got := survey(t, root, ""); got[want] != "-rw-r--r-- new x1" {
			t.Errorf("to %q: %q", dest, got)
		}
	}
	root := t.TempDir()
	check(t, archive.Copy(reader(t, dir("d"), file("d/a", "1"), hardLink("d/b", "d/a")), "d", root+"/renamed", archive.Limits{}))
	if got := survey(t, root, ""); len(got) != 3 || got["renamed/b"] != "-rw-r--r-- 1 x2" {
		t.Errorf("a directory: %q", got)
	}
}

// guarded returns a destination with a link that leads out of it, and a check
// that nothing around it has changed.
func guarded(t *testing.T) (dest string, unchanged func()) {
	root := t.TempDir()
	dest = root + "/a/b/dest"
	check(t, os.MkdirAll(dest, 0o755), os.Mkdir(root+"/a/b/out", 0o755), os.WriteFile(root+"/a/b/out/victim", []byte("safe"), 0o644),
		os.Symlink("../out", dest+"/way"))
	before := survey(t, root, "a/b/dest")
	return dest, func() {
		t.Helper()
		if diff := cmp.Diff(before, survey(t, root, "a/b/dest")); diff != "" {
			t.Errorf("outside the destination:\n%s", diff)
		}
	}
}

func TestNothingLeadsOutside(t *testing.T) {
	for name, members := range map[string]func(out string) entries{
		"dots":              func(string) entries { return entries{file("x/../../out/victim", "bad")} },
		"absolute":          func(out string) entries { return entries{file(out+"/victim", "bad")} },
		"new symlink":       func(out string) entries { return entries{symlink("l", out), file("l/victim", "bad")} },
		"old symlink":       func(string) entries { return entries{file("way/new/deep", "bad")} },
		"directory on link": func(string) entries { return entries{dir("way").WithMode(0)} },
		"hard link":         func(string) entries { return entries{hardLink("h", "../out/victim")} },
		"link by symlink":   func(string) entries { return entries{hardLink("h", "way/victim")} },
	} {
		dest, unchanged := guarded(t)
		if err := archive.Extract(reader(t, members(filepath.Dir(dest)+"/out")...), dest, archive.Limits{}); !errors.Is(err, archive.ErrUnsafe) {
			t.Errorf("%s: %v", name, err)
		}
		unchanged()
	}

	dest, unchanged := guarded(t)
	check(t, archive.Extract(reader(t,
		dir(".").WithMode(0), symlink("l", "../out/victim"), hardLink("h", "l"), hardLink("h", "l"), file("l", "new"), file("h", "new"),
		file("su", "").WithMode(0o6777), testimage.Special("sda", tar.TypeBlock, 8, 0)), dest, archive.Limits{}))
	unchanged()
	want := map[string]string{"l": "-rw-r--r-- new x1", "h": "-rw-r--r-- new x1", "su": "-rwxr-xr-x  x1", "way": "Lrwxrwxrwx ../out"}
	if diff := cmp.Diff(want, survey(t, dest, "")); diff != "" {
		t.Error(diff)
	}
}

func TestCopyTakesOnlyWhatWasAskedFor(t *testing.T) {
	for _, members := range []entries{{file(".profile", "")}, {file("f2", "")}, {symlink("f", "."), file("f/.profile", "")}, {hardLink("f", "key")}} {
		dest := t.TempDir()
		check(t, os.WriteFile(dest+"/key", nil, 0o600))
		if err := archive.Copy(reader(t, members...), "f", dest, archive.Limits{}); !errors.Is(err, archive.ErrUnsafe) {
			t.Errorf("%s: %v", members[0].Name, err)
		}
	}
}

func TestCopyDoesNotReplaceAPipe(t *testing.T) {
	dest := t.TempDir()
	check(t, syscall.Mkfifo(dest+"/f", 0o644))
	for _, target := range []string{dest, dest + "/f"} {
		if err := archive.Copy(reader(t, file("f", "data")), "f", target, archive.Limits{}); err == nil || !strings.Contains(err.Error(), "a pipe") {
			t.Errorf("%s: %v", target, err)
		}
	}
	if got := survey(t, dest, "")["f"]; got != "prw-r--r--" {
		t.Errorf("it is now %s", got)
	}
}

func TestFailureLosesNothing(t *testing.T) {
	dest := t.TempDir()
	check(t, os.WriteFile(dest+"/f", []byte("old"), 0o644), os.Mkdir(dest+"/d", 0o700))
	before := survey(t, dest, "")
	for want, data := range map[string][]byte{
		`"f": unexpected EOF`:     testimage.Tar(t, file("f", strings.Repeat("x", 2000)))[:1000],
		"a directory has that":    testimage.Tar(t, dir("d"), file("d", "")),
		"is not a directory":      testimage.Tar(t, file("f/x", "")),
		`"\x1b[2J": no such`:      testimage.Tar(t, hardLink("\x1b[2J", "\x1b[H")),
		"over the limit of 3 KiB": testimage.Tar(t, file("f", strings.Repeat("x", 3073))),
		"over the limit of 4 ent": testimage.Tar(t, file("1/2/3/4/5", "")),
	} {
		err := archive.Extract(bytes.NewReader(data), dest, archive.Limits{Entries: 4, Bytes: 3 << 10})
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\x1b") {
			t.Errorf("got %q, want %s", err, want)
		}
		if diff := cmp.Diff(before, survey(t, dest, "")); diff != "" {
			t.Errorf("%s:\n%s", want, diff)
		}
	}
}

// A line is an entry: its type, name and target. So that a fault here could not
// harm the machine, no name is absolute and a script goes up twice at most.
func FuzzExtract(f *testing.F) {
	f.Add("5 d\n2 d/l ../way\n1 h d/l\n0 h\n0 d/l/victim")
	f.Add("2 l ..\n5 l/out\n1 h way/victim")
	f.Fuzz(func(t *testing.T, script string) {
		if strings.Count(script, "..") > 2 {
			return
		}
		var buf bytes.Buffer
		w := tar.NewWriter(&buf)
		for line := range strings.Lines(script) {
			fields := append(strings.Fields(line), "0", "f", "t")
			// What cannot be encoded is left out.
			_ = w.WriteHeader(&tar.Header{Typeflag: fields[0][0], Name: "./" + fields[1], Linkname: "./" + fields[2], Mode: 0o700})
		}
		dest, unchanged := guarded(t)
		_ = archive.Extract(&buf, dest, archive.Limits{Entries: 100})
		unchanged()
	})
}
