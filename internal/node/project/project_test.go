package project_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/node/project"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

func check(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func writeFiles(t testing.TB, dir string, files map[string]string) string {
	t.Helper()
	for name, content := range files {
		path := filepath.Join(dir, name)
		check(t, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600))
	}
	return dir
}

// drive returns the path of a drive that has passed e2fsck, and is not held.
func drive(t *testing.T, cache, dir string, opts project.Options) string {
	t.Helper()
	img, err := project.Drive(t.Context(), cache, dir, opts)
	check(t, err)
	defer img.Hold.Close()
	testimage.Fsck(t, img.Path)
	return img.Path
}

// names lists all but the directories of a drive.
func names(t *testing.T, drive string) string {
	t.Helper()
	out := t.TempDir()
	testimage.Debugfs(t, drive, "rdump / "+out)
	var all []string
	check(t, fs.WalkDir(os.DirFS(out), ".", func(name string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			all = append(all, name)
		}
		return err
	}))
	slices.Sort(all)
	return strings.Join(all, " ")
}

func drives(t *testing.T, cache string) int {
	found, err := filepath.Glob(cache + "/*/*.ext4")
	check(t, err)
	return len(found)
}

func TestWhatADriveHolds(t *testing.T) {
	outside := writeFiles(t, t.TempDir(), map[string]string{"key": "outside-secret"})
	dir := writeFiles(t, t.TempDir(), map[string]string{"src/private": "text", "run": "#!", "state/other": "outside-secret"})
	check(t, os.Chmod(dir+"/run", 0o700|fs.ModeSetuid), syscall.Mkfifo(dir+"/fifo", 0o600),
		os.Symlink(outside, dir+"/to-dir"), os.Symlink("../"+filepath.Base(outside)+"/key", dir+"/to-file"))
	path := drive(t, dir+"/cache", dir, project.Options{UID: 70001, GID: 7, Exclude: []string{dir + "/state", dir + "/absent"}})

	if got := names(t, path); got != "run src/private to-dir to-file" {
		t.Errorf("it has %s", got)
	}
	for command, want := range map[string]string{
		"stat /": "Mode:  0755", "stat /src": "Mode:  0755", "stat /src/private": "Mode:  0644", "stat /run": "Mode:  0755",
		"stat /to-dir": "Type: symlink", "stat /to-file": "User: 70001   Group:     7", "cat /src/private": "text",
	} {
		if got := testimage.Debugfs(t, path, command); !strings.Contains(got, want) {
			t.Errorf("%s: no %q in %s", command, want, got)
		}
	}
	if data, err := os.ReadFile(path); err != nil || strings.Contains(string(data), "outside-secret") {
		t.Errorf("it has bytes from outside: %v", err)
	}
}

func TestEveryChangeIsSeen(t *testing.T) {
	cache, dir := t.TempDir(), writeFiles(t, t.TempDir(), map[string]string{"d/f": "1"})
	file, past := dir+"/d/f", time.Unix(1e9, 0)
	check(t, os.Chtimes(file, past, past))
	last := drive(t, cache, dir, project.Options{})
	for i, change := range []func() error{
		func() error { return errors.Join(os.WriteFile(file, []byte("2"), 0), os.Chtimes(file, past, past)) },
		func() error { return os.Chmod(file, 0o700) },
		func() error { return os.Mkdir(dir+"/e", 0o755) },
		func() error { return os.Rename(file, dir+"/e/f") },
		func() error { return os.Symlink("a", dir+"/l") },
		func() error { return errors.Join(os.Remove(dir+"/l"), os.Symlink("b", dir+"/l")) },
		func() error { return os.Remove(dir + "/e/f") },
	} {
		time.Sleep(30 * time.Millisecond) // so that the stamp is trusted
		drive(t, cache, dir, project.Options{})
		check(t, change())
		next := drive(t, cache, dir, project.Options{})
		if next == last {
			t.Errorf("change %d was missed", i)
		}
		last = next
	}
	if drive(t, cache, dir, project.Options{UID: 1}) == last {
		t.Error("another owner got the same drive")
	}
}

func TestEqualContentsShareADrive(t *testing.T) {
	cache, files := t.TempDir(), map[string]string{"a": "1", "d/b": "2"}
	paths := make([]string, 4)
	var wg sync.WaitGroup
	for i := range paths {
		dir := writeFiles(t, t.TempDir(), files)
		check(t, os.Chtimes(dir+"/a", time.Time{}, time.Unix(int64(i), 0)))
		wg.Go(func() {
			if img, err := project.Drive(t.Context(), cache, dir, project.Options{}); err != nil {
				t.Error(err)
			} else {
				paths[i] = img.Path
				img.Hold.Close()
			}
		})
	}
	wg.Wait()
	if len(slices.Compact(paths)) != 1 || drives(t, cache) != 1 {
		t.Errorf("the drives are %q", paths)
	}
}

func TestAnUnchangedProjectIsNotRead(t *testing.T) {
	cache, dir := t.TempDir(), writeFiles(t, t.TempDir(), map[string]string{"f": "1", ".sbxignore": "*.log"})
	time.Sleep(30 * time.Millisecond)
	first := drive(t, cache, dir, project.Options{})
	writeFiles(t, dir, map[string]string{"new.log": ""})

	events, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	check(t, err)
	defer unix.Close(events)
	_, err = unix.InotifyAddWatch(events, dir+"/f", unix.IN_OPEN)
	check(t, err)
	opened := func() bool {
		n, _ := unix.Read(events, make([]byte, 4096))
		return n > 0
	}
	if drive(t, cache, dir, project.Options{}) != first || opened() {
		t.Error("the drive was made again")
	}
	check(t, os.Remove(first))
	if drive(t, cache, dir, project.Options{}) != first || !opened() {
		t.Error("a lost drive was not made again")
	}
}

func TestOldDrivesAreCollected(t *testing.T) {
	cache, dir := t.TempDir(), t.TempDir()
	running, err := project.Drive(t.Context(), cache, dir, project.Options{})
	check(t, err)
	for i := range 3 {
		drive(t, cache, writeFiles(t, dir, map[string]string{"f": fmt.Sprint(i)}), project.Options{})
	}
	expect := func(keep time.Duration, want int) {
		t.Helper()
		before := drives(t, cache)
		if freed, err := project.Collect(cache, keep); err != nil || drives(t, cache) != want || (freed > 0) != (want < before) {
			t.Errorf("%d drives became %d, not %d: %d, %v", before, drives(t, cache), want, freed, err)
		}
	}
	expect(time.Hour, 2)
	expect(0, 1)
	running.Hold.Close()
	expect(0, 0)
}

func TestHomeIsRefused(t *testing.T) {
	parent := writeFiles(t, t.TempDir(), map[string]string{"me/work/f": ""})
	home, alias := parent+"/me", t.TempDir()+"/alias"
	check(t, os.Symlink(home, alias))
	t.Setenv("HOME", alias)
	// Were the check broken, this would still keep it from reading /.
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, dir := range []string{"/", home, alias, home + "/work/..", parent} {
		if _, err := project.Drive(cancelled, t.TempDir(), dir, project.Options{}); !errors.Is(err, project.ErrTooBroad) {
			t.Errorf("%s: %v", dir, err)
		}
	}
	drive(t, t.TempDir(), alias+"/work", project.Options{})
	if got := names(t, drive(t, t.TempDir(), alias, project.Options{AllowHome: true})); got != "work/f" {
		t.Errorf("with the flag it has %s", got)
	}
}

func TestMistakes(t *testing.T) {
	dir := writeFiles(t, t.TempDir(), map[string]string{"file": "", "bad/.sbxignore": "ok\n[a-", "odd/.sbxignore/x": "", "huge/f": "", "lost/f": ""})
	check(t, os.Truncate(dir+"/huge/f", project.MaxBytes+1), os.Symlink("nowhere", dir+"/lost/.sbxignore"))
	for name, want := range map[string]string{
		"none": "no such file", "file": "not a directory", "bad": "bad/.sbxignore:2: not a pattern",
		"odd": "must be a regular file", "huge": "over the limit", "lost": ".sbxignore: no such file",
	} {
		if _, err := project.Drive(t.Context(), t.TempDir(), dir+"/"+name, project.Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestIgnoresAsGitDoes(t *testing.T) {
	git := testimage.Tool(t, "git")
	files := map[string]string{"sub/.sbxignore": "/local\n!keep.log\n"}
	for _, name := range []string{
		".env", "a.log", "#x", "!y", "sp ", "build", "local", "n1", "nx", "doc/a.md", "doc/deep/b.md", "doc/build/c",
		"sub/.env", "sub/keep.log", "sub/local", "sub/doc/a.md", "sub/doc/local", "sub/x/y/doc/z/w",
	} {
		files[name] = ""
	}
	for _, rules := range []string{
		"\ufeff.env\r\n*.log\r\n# a.md\r\n", "/.env\nbuild/", "doc/*.md", "**/doc/*.md", "doc/**\n!doc/a.md", "sub/**/doc/**/w\nsub/**/a.md",
		"doc\n!doc/a.md", "*\n!*/\n!*.md", "\\#x\n\\!y\nsp\\ \nlocal  ", "n[!0-9]", "n?\n!n[x]", "**", "doc/**/", "/*\n!/sub",
	} {
		files[".sbxignore"] = rules
		dir := writeFiles(t, t.TempDir(), files)
		list := exec.Command("sh", "-c", `"$0" init -q && "$0" ls-files -z --others --exclude-per-directory=.sbxignore`, git)
		list.Env = []string{"GIT_DIR=" + t.TempDir(), "GIT_WORK_TREE=" + dir, "GIT_CONFIG_NOSYSTEM=1"}
		list.Dir = dir
		out, err := list.Output()
		check(t, err)
		want := strings.ReplaceAll(strings.TrimSuffix(string(out), "\x00"), "\x00", " ")
		if got := names(t, drive(t, t.TempDir(), dir, project.Options{})); got != want {
			t.Errorf("with %q\n got %s\nwant %s", rules, got, want)
		}
	}
}

func BenchmarkUnchanged10000Files(b *testing.B) {
	files := map[string]string{".sbxignore": "node_modules\n*.log\n*.o\n/dist\n.env*\n"}
	for i := range 10_000 {
		files[fmt.Sprintf("pkg%d/sub%d/file%d.go", i/100, i/10, i)] = "package p"
	}
	cache, dir := b.TempDir(), writeFiles(b, b.TempDir(), files)
	use := func() {
		img, err := project.Drive(b.Context(), cache, dir, project.Options{})
		check(b, err)
		img.Hold.Close()
	}
	time.Sleep(30 * time.Millisecond)
	for use(); b.Loop(); {
		use()
	}
}
