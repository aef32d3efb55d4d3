package builder

import (
	"io/fs"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestDiff(t *testing.T) {
	type file = snapshotfmt.InventoryFile
	type pkg = snapshotfmt.Package
	a := dirRef(t, "demo:a")
	b := a.WithTag("b")
	fatal.Must(publishSnapshot(t, Options{Push: a}, snapshottest.Options{Seed: 1}, snapshotfmt.Inventory{
		Files: []file{
			{Path: "/same", Mode: 0o644, Size: 1, Digest: "sha256:01"},
			{Path: "/edited", Mode: 0o644, Size: 1, Digest: "sha256:02"},
			{Path: "/gone", Mode: fs.ModeDir | 0o755},
			{Path: "/su", Mode: 0o755, Size: 1, Digest: "sha256:03"},
		},
		Packages: []pkg{{Name: "libc6", Arch: "amd64", Version: "1"}, {Name: "libc6", Arch: "i386", Version: "1"}},
	}))
	built := fatal.Must(publishSnapshot(t, Options{Push: b, Base: a, Compare: true}, snapshottest.Options{Seed: 2}, snapshotfmt.Inventory{
		Files: []file{
			{Path: "/same", Mode: 0o644, Size: 1, Digest: "sha256:01"},
			{Path: "/edited", Mode: 0o644, Size: 1, Digest: "sha256:04"},
			{Path: "/link", Mode: fs.ModeSymlink | 0o777, Link: "same"},
			{Path: "/su", Mode: fs.ModeSetuid | 0o755, Size: 1, Digest: "sha256:03"},
		},
		Packages: []pkg{{Name: "libc6", Arch: "amd64", Version: "2"}, {Name: "tmux", Arch: "amd64", Version: "3"}},
	}))

	got := fatal.Must(Diff(t.Context(), a, b, DiffOptions{Home: t.TempDir()}))
	want := &Difference{
		A: built.Base.Digest, B: built.Digest, Fetch: got.Fetch, Settings: []Change{},
		Packages: []Change{{Changed, "libc6:amd64", "1", "2"}, {Removed, "libc6:i386", "1", ""}, {Added, "tmux:amd64", "", "3"}},
		Files: []Change{
			{Changed, "/edited", "-rw-r--r-- 0:0 1 B 02", "-rw-r--r-- 0:0 1 B 04"},
			{Removed, "/gone", "drwxr-xr-x 0:0", ""},
			{Added, "/link", "", "Lrwxrwxrwx 0:0 -> same"},
			{Changed, "/su", "-rwxr-xr-x 0:0 1 B 03", "urwxr-xr-x 0:0 1 B 03"},
		},
	}
	if diff := cmp.Diff(want, got) + cmp.Diff(want, built.Changes); diff != "" {
		t.Error(diff)
	}
	if got.Fetch <= 0 || got.Fetch > built.Size.New {
		t.Errorf("a host fetches %d bytes of a build with %d new ones", got.Fetch, built.Size.New)
	}
}
