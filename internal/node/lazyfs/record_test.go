package lazyfs_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func record(t *testing.T, bundle *snapshotfmt.Bundle, dir string) *lazyfs.Recording {
	t.Helper()
	r, err := lazyfs.Record(bundle, dir)
	if errors.Is(err, lazyfs.ErrUnavailable) {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.Close() })
	return r
}

func TestRecordNotesPagesInOrderWithNoReadahead(t *testing.T) {
	bundle := snapshottest.NewBundle(t, snapshottest.Options{})
	dir := filepath.Join(t.TempDir(), "a mount, with=signs")
	r := record(t, bundle, dir)
	for _, e := range []snapshotfmt.Extent{{File: "memory", Page: 100}, {File: "rootfs.ext4", Page: 7}, {File: "memory", Page: 100}, {File: "memory", Page: 3}} {
		f, err := os.OpenFile(r.Bundle.Path(e.File), os.O_RDWR, 0)
		if err != nil {
			t.Fatal(err)
		}
		got := make([]byte, 10)
		_, err = f.ReadAt(got, e.Page*4096+5)
		if want, _ := os.ReadFile(bundle.Path(e.File)); err != nil || !bytes.HasPrefix(want[e.Page*4096+5:], got) {
			t.Errorf("page %d of %s: wrong bytes, or %v", e.Page, e.File, err)
		}
		if _, err := f.WriteAt(make([]byte, 4096), 200*4096); err == nil {
			t.Error("a write succeeded")
		}
		f.Close()
	}
	want := snapshotfmt.HotSet{{File: "memory", Page: 100, Count: 1}, {File: "rootfs.ext4", Page: 7, Count: 1}, {File: "memory", Page: 3, Count: 1}}
	if diff := cmp.Diff(want, r.Hot()); diff != "" {
		t.Error(diff)
	}
	if err := r.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Lstat(dir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the mount point is left: %v", err)
	}
}

// A VMM that inherited the device would keep the mount alive after its server
// was killed, and then wait on it for ever.
func TestChildrenDoNotInheritTheDevice(t *testing.T) {
	record(t, snapshottest.NewBundle(t, snapshottest.Options{Pages: 4}), filepath.Join(t.TempDir(), "mount"))
	found := false
	for fd := range 256 {
		var device, stat unix.Stat_t
		if unix.Stat("/dev/fuse", &device) == nil && unix.Fstat(fd, &stat) == nil && stat.Rdev == device.Rdev {
			found = true
			if flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); flags&unix.FD_CLOEXEC == 0 {
				t.Errorf("descriptor %d stays open across exec", fd)
			}
		}
	}
	if !found {
		t.Error("/dev/fuse is not open")
	}
}

func TestMergeKeepsEarliestUse(t *testing.T) {
	disk := func(page, count int64) snapshotfmt.Extent {
		return snapshotfmt.Extent{File: snapshotfmt.FileRootfs, Page: page, Count: count}
	}
	got := lazyfs.Merge(snapshotfmt.HotSet{disk(10, 2), disk(50, 1), disk(90, 1)}, snapshotfmt.HotSet{disk(11, 2), disk(90, 1), disk(70, 1)})
	if diff := cmp.Diff(snapshotfmt.HotSet{disk(10, 3), disk(50, 1), disk(90, 1), disk(70, 1)}, got); diff != "" {
		t.Error(diff)
	}
}
