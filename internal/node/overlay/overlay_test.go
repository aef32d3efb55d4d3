package overlay

import (
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
)

const page = 4096

func noFUSE() error { return lazyfs.ErrUnavailable }

func needFUSE(t *testing.T) {
	if err := lazyfs.Available(); err != nil {
		t.Skip(err)
	}
}

// newSpec makes inputs in dir, and returns what the view must hold. The base ends
// in a hole, and one changed range is a hole too.
func newSpec(dir string) (Spec, []byte) {
	spec := Spec{
		Dir: filepath.Join(dir, "view"), Base: filepath.Join(dir, "base"), Pages: filepath.Join(dir, "pages"),
		Changed: []sparse.Range{{Length: page}, {Offset: page, Length: page}, {Offset: 9 * page, Length: 70 * page}, {Offset: 90 * page, Length: page}, {Offset: 255 * page, Length: page}},
	}
	want := append(snapshottest.Noise(1, 0, 128*page), make([]byte, 128*page)...)
	fatal.Check(errors.Join(os.WriteFile(spec.Base, want[:128*page], 0o600), os.Truncate(spec.Base, 256*page)))
	pages := fatal.Must(os.Create(spec.Pages))
	defer pages.Close()
	for i, r := range spec.Changed {
		if clear(want[r.Offset:r.End()]); i != 3 {
			copy(want[r.Offset:], snapshottest.Noise(2, uint64(i), int(r.Length)))
			fatal.Must(pages.WriteAt(want[r.Offset:r.End()], r.Offset))
		}
	}
	return spec, want
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited a minute for %s", what)
		}
	}
}

func gone(dir string) func() bool {
	return func() bool { _, err := os.Lstat(dir); return errors.Is(err, os.ErrNotExist) }
}

// xfs mounts a filesystem that has reflinks.
func xfs(t *testing.T) string {
	image, dir := filepath.Join(t.TempDir(), "xfs"), t.TempDir()
	fatal.Check(errors.Join(os.WriteFile(image, nil, 0o600), os.Truncate(image, 320<<20)))
	for _, argv := range [][]string{{"mkfs.xfs", "-q", image}, {"mount", "-o", "loop", image, dir}} {
		if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
			t.Skipf("%s: %v: %s", argv[0], err, out)
		}
	}
	t.Cleanup(func() { fatal.Check(syscall.Unmount(dir, syscall.MNT_DETACH)) })
	return dir
}

func TestViewOutlivesItsInputsAndGoesWithItsLastHandle(t *testing.T) {
	for _, way := range []string{"reflink", "served", "copy"} {
		t.Run(way, func(t *testing.T) {
			dir, canServe := t.TempDir(), lazyfs.Available
			switch way {
			case "reflink":
				dir = xfs(t)
			case "served":
				needFUSE(t)
			case "copy":
				canServe = noFUSE
			}
			spec, want := newSpec(dir)
			reflinks := sparse.Clone(filepath.Join(dir, "probe"), spec.Base) == nil
			first := fatal.Must(open(t.Context(), spec, canServe))
			second := fatal.Must(first.Share(t.Context()))
			fatal.Check(errors.Join(os.Remove(spec.Base), os.Remove(spec.Pages), first.Close(), Sweep(filepath.Join(dir, "none")), Clear(spec.Dir)))
			if served := second.Watch != nil; served != (way == "served" && !reflinks) {
				t.Errorf("served is %v", served)
			}
			if !bytes.Equal(fatal.Must(os.ReadFile(second.Path)), want) {
				t.Error("the view has other bytes")
			}
			fatal.Check(second.Close())
			eventually(t, "the directory to go", gone(spec.Dir))
		})
	}
}

// served opens a view that has a server.
func served(t *testing.T, spec Spec) *View {
	needFUSE(t)
	v := fatal.Must(Open(t.Context(), spec))
	t.Cleanup(func() {
		fatal.Check(v.Close())
		eventually(t, "the directory to go", func() bool { return Clear(spec.Dir) == nil && gone(spec.Dir)() })
	})
	if v.Watch == nil {
		t.Skip("this filesystem has reflinks")
	}
	return v
}

func TestServerKeepsTheTemplateAndFailsWithIt(t *testing.T) {
	spec, want := newSpec(t.TempDir())
	lower := served(t, spec)
	fds := fatal.Must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	template, server := t.TempDir(), os.NewFile(uintptr(fds[0]), "server")
	defer server.Close()
	spec.Dir, spec.Base = filepath.Join(t.TempDir(), "view"), lower.Path
	spec.Keep = []*os.File{fatal.Must(flock.Open(template, flock.Shared)), nil, os.NewFile(uintptr(fds[1]), "watch")}
	v := served(t, spec)
	fatal.Check(errors.Join(spec.Keep[0].Close(), spec.Keep[2].Close()))
	if _, err := flock.Open(template, flock.TryExclusive); !errors.Is(err, flock.ErrHeld) {
		t.Errorf("the template is not held: %v", err)
	}
	if !bytes.Equal(fatal.Must(os.ReadFile(v.Path)), want) {
		t.Error("a view of a served file has other bytes")
	}
	fatal.Must(server.WriteString("the store is down\n"))
	if reason := string(fatal.Must(io.ReadAll(v.Watch))); reason != "the store is down\n" {
		t.Errorf("the reason is %q", reason)
	}
}

func TestPageThatCannotBeReadIsAFailureAndNotZeros(t *testing.T) {
	spec, _ := newSpec(t.TempDir())
	v := served(t, spec)
	fatal.Check(os.Truncate(spec.Base, page))
	reason := make(chan []byte)
	go func() {
		text, _ := io.ReadAll(v.Watch)
		v.Watch.Close()
		reason <- text
	}()
	if _, err := os.ReadFile(v.Path); err == nil || !bytes.Contains(<-reason, []byte("reading the memory")) {
		t.Errorf("got %v, or no reason", err)
	}
}

func TestKilledServerIsNoticedAndSwept(t *testing.T) {
	spec, _ := newSpec(t.TempDir())
	spec.Dir = filepath.Join(t.TempDir(), "view")
	v := served(t, spec)
	for _, path := range fatal.Must(filepath.Glob("/proc/[0-9]*/cmdline")) {
		if argv, _ := os.ReadFile(path); bytes.HasPrefix(argv, []byte(serverName+"\x00"+spec.Dir+"\x00")) {
			fatal.Check(syscall.Kill(fatal.Must(strconv.Atoi(strings.Split(path, "/")[2])), syscall.SIGKILL))
		}
	}
	if reason := fatal.Must(io.ReadAll(v.Watch)); len(reason) > 0 {
		t.Errorf("the watch gave %q", reason)
	}
	if _, err := v.Share(t.Context()); err == nil {
		t.Error("a dead view was shared")
	}
	v.hold.Close() // as if this process were killed too
	eventually(t, "the sweep", func() bool { return Sweep(filepath.Dir(spec.Dir)) == nil && gone(spec.Dir)() })
}

func TestBadRangesAreRefused(t *testing.T) {
	spec, _ := newSpec(t.TempDir())
	for _, spec.Changed = range [][]sparse.Range{
		{{Offset: 256 * page, Length: page}}, {{Offset: -page, Length: page}}, {{Offset: page}},
		{{Offset: page, Length: page}, {Length: page}},
	} {
		if _, err := Open(t.Context(), spec); err == nil || !gone(spec.Dir)() {
			t.Errorf("%v: got %v", spec.Changed, err)
		}
	}
}
