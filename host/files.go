package host

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"os"
	"path"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/archive"
)

// In the methods below, a relative path in the guest starts at the sandbox's
// working directory.

// ReadFile returns a file's content, or an error if it has more than limit bytes.
func (s *Sandbox) ReadFile(ctx context.Context, path string, limit int64) ([]byte, error) {
	data, err := s.inner.Guest().ReadFile(ctx, path, limit)
	return data, s.inner.Explain(err)
}

// WriteFile replaces a file atomically, and makes its missing directories.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content []byte, perm fs.FileMode) error {
	dir, tar, err := archive.OneFile(path, perm, int64(len(content)), bytes.NewReader(content))
	if err != nil {
		return errkind.Invalid(err)
	}
	return s.CopyIn(ctx, dir, tar)
}

// CopyIn unpacks a tar in the guest, for the sandbox's user. As with cp, it goes
// inside path if that is a directory or ends with a slash; otherwise its one top
// entry is renamed to path.
func (s *Sandbox) CopyIn(ctx context.Context, path string, tar io.Reader) error {
	return s.inner.Explain(s.inner.Guest().CopyIn(ctx, path, "", tar))
}

// CopyOut writes a file or a directory as a tar, under its own last element.
// Whatever the guest does, no entry lies outside the archive's root or behind one
// of its symlinks.
func (s *Sandbox) CopyOut(ctx context.Context, path string, tar io.Writer) error {
	return s.inner.Explain(s.inner.Guest().CopyOut(ctx, path, tar))
}

// Upload copies a file or a directory from the host, placing it as CopyIn does.
// A source that ends in "/." stands for a directory's contents.
func (s *Sandbox) Upload(ctx context.Context, hostPath, guestPath string) error {
	if _, err := os.Stat(hostPath); err != nil {
		return err
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(archive.Pack(w, hostPath, topName(hostPath))) }()
	return s.CopyIn(ctx, guestPath, r)
}

// Download is Upload the other way. Whatever the guest sends, nothing is written
// outside the destination, nor more than 64 GiB or a million files.
func (s *Sandbox) Download(ctx context.Context, guestPath, hostPath string) error {
	name := topName(guestPath)
	if name == "." {
		guestPath += "/."
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(s.CopyOut(ctx, guestPath, w)) }()
	if name == "." {
		return archive.Extract(r, hostPath, archive.Limits{})
	}
	return archive.Copy(r, name, hostPath, archive.Limits{})
}

// topName is what a path is called in a tar: its last element, or "." if it has none of its own.
func topName(p string) string {
	if name := path.Base(p); name != "/" && name != ".." {
		return name
	}
	return "."
}

// Changes lists what was changed in a writable project. It is the guest's word.
func (s *Sandbox) Changes(ctx context.Context) ([]Change, error) {
	kinds := [...]ChangeKind{wire.Added: Added, wire.Modified: Modified, wire.Deleted: Deleted}
	changes, err := s.inner.Guest().Changes(ctx, wire.ProjectDir)
	all := make([]Change, len(changes))
	for i, c := range changes {
		all[i] = Change{Path: c.Path, Kind: kinds[c.Kind], Dir: c.Dir}
	}
	return all, s.inner.Explain(err)
}

// ExportChanges writes what was changed in a writable project as a tar. As in an
// OCI layer, an empty file .wh.NAME stands for the deletion of NAME.
func (s *Sandbox) ExportChanges(ctx context.Context, tar io.Writer) error {
	return s.inner.Explain(s.inner.Guest().ExportChanges(ctx, wire.ProjectDir, tar))
}
