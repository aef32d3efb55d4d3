package host

import (
	"context"
	"io"
	"io/fs"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Stat describes a file. It does not follow a symlink at the end of path.
func (s *Sandbox) Stat(ctx context.Context, path string, as sandbox.Access) (sandbox.FileInfo, error) {
	return s.describe(s.inner.Guest().OnPath(ctx, wire.OpStat, onPath(path, as)))
}

// List describes what is in a directory, to a depth of at least 1. Entries come
// in order of name, each directory before its contents. No symlink in it is followed.
func (s *Sandbox) List(ctx context.Context, path string, depth int, as sandbox.Access) ([]sandbox.FileInfo, error) {
	r := onPath(path, as)
	if r.Depth = depth; depth < 1 {
		return nil, wire.Invalidf("a list's depth is at least 1, not %d", depth)
	}
	entries, err := s.inner.Guest().List(ctx, r)
	all := make([]sandbox.FileInfo, len(entries))
	for i, entry := range entries {
		all[i] = fileInfo(entry)
	}
	return all, s.inner.Explain(err)
}

// Mkdir makes a directory and its missing parents. If perm is zero it has 0755.
// If path exists, the error is fs.ErrExist.
func (s *Sandbox) Mkdir(ctx context.Context, path string, perm fs.FileMode, as sandbox.Access) (sandbox.FileInfo, error) {
	r := onPath(path, as)
	r.Mode = uint32(perm.Perm())
	return s.describe(s.inner.Guest().OnPath(ctx, wire.OpMkdir, r))
}

// Move renames a file or directory, also to another filesystem. It replaces a file
// or an empty directory at to, and makes its missing parents.
func (s *Sandbox) Move(ctx context.Context, from, to string, as sandbox.Access) (sandbox.FileInfo, error) {
	r := onPath(from, as)
	r.To = to
	return s.describe(s.inner.Guest().OnPath(ctx, wire.OpMove, r))
}

// Remove removes a file or an empty directory. With recursive it removes whatever
// is there, and a missing path is no error.
func (s *Sandbox) Remove(ctx context.Context, path string, recursive bool, as sandbox.Access) error {
	r := onPath(path, as)
	r.Recursive = recursive
	_, err := s.inner.Guest().OnPath(ctx, wire.OpRemove, r)
	return s.inner.Explain(err)
}

// ReadTo copies a file of any size to w.
func (s *Sandbox) ReadTo(ctx context.Context, path string, w io.Writer, opts sandbox.ReadOptions) error {
	r := onPath(path, opts.Access)
	if r.Offset, r.Length = opts.Offset, opts.Length; min(r.Offset, r.Length) < 0 {
		return wire.Invalidf("a read's offset and length cannot be negative")
	}
	return s.inner.Explain(s.inner.Guest().Read(ctx, r, w))
}

// WriteFrom copies content of any size into a file, and makes its missing
// directories. Unlike WriteFile it writes in place, as a program would: it follows
// a symlink, and after a failure the file has what had arrived.
func (s *Sandbox) WriteFrom(ctx context.Context, path string, content io.Reader, opts sandbox.WriteOptions) (sandbox.FileInfo, error) {
	r := onPath(path, opts.Access)
	r.Mode, r.Append, r.Chown, r.DropXattrs = uint32(opts.Perm.Perm()), opts.Append, opts.Chown, opts.DropXattrs
	for _, name := range slices.Sorted(maps.Keys(opts.Xattrs)) {
		r.Xattrs = append(r.Xattrs, wire.Xattr{Name: name, Value: opts.Xattrs[name]})
	}
	return s.describe(s.inner.Guest().Write(ctx, r, content))
}

// Watch returns once changes in a directory are being noted. It lasts until ctx
// ends, or the Watcher is closed.
func (s *Sandbox) Watch(ctx context.Context, path string, opts sandbox.WatchOptions) (sandbox.Watcher, error) {
	r := onPath(path, opts.Access)
	r.Recursive, r.WithInfo = opts.Recursive, opts.WithInfo
	w, err := s.inner.Guest().Watch(ctx, r)
	if err != nil {
		return nil, s.inner.Explain(err)
	}
	return watcher{w, s}, nil
}

type watcher struct {
	*guest.Watcher
	sandbox *Sandbox
}

func (w watcher) Next() (sandbox.FileEvent, error) {
	e, err := w.Watcher.Next()
	if err != nil {
		return sandbox.FileEvent{}, w.sandbox.inner.Explain(err)
	}
	ops := [...]sandbox.FileOp{
		wire.Created: sandbox.OpCreate, wire.Written: sandbox.OpWrite, wire.Removed: sandbox.OpRemove,
		wire.Renamed: sandbox.OpRename, wire.Chmodded: sandbox.OpChmod, wire.Synced: sandbox.OpSync,
	}
	event := sandbox.FileEvent{Op: ops[e.Op], Path: e.Path}
	if e.Info.Path != "" {
		event.Info = new(fileInfo(e.Info))
	}
	return event, nil
}

func onPath(path string, as sandbox.Access) wire.PathRequest {
	return wire.PathRequest{Path: path, User: as.User, Restricted: as.Restricted}
}

func (s *Sandbox) describe(info wire.FileInfo, err error) (sandbox.FileInfo, error) {
	if err != nil {
		return sandbox.FileInfo{}, s.inner.Explain(err)
	}
	return fileInfo(info), nil
}

func fileInfo(f wire.FileInfo) sandbox.FileInfo {
	info := sandbox.FileInfo{
		Path: f.Path, Type: fileType(f.Mode), Mode: f.Mode & 0o7777, Size: f.Size, ModTime: time.Unix(0, f.ModTime),
		UID: f.UID, GID: f.GID, Owner: f.Owner, Group: f.Group,
		Link: f.Link, Target: f.Target, TargetType: fileType(f.TargetMode), TargetMode: f.TargetMode & 0o7777,
	}
	if len(f.Xattrs) > 0 {
		info.Xattrs = map[string]string{}
	}
	for _, x := range f.Xattrs {
		info.Xattrs[x.Name] = x.Value
	}
	return info
}

func fileType(mode uint32) sandbox.FileType {
	return map[uint32]sandbox.FileType{
		unix.S_IFREG: sandbox.TypeFile, unix.S_IFDIR: sandbox.TypeDir, unix.S_IFLNK: sandbox.TypeSymlink,
		unix.S_IFCHR: sandbox.TypeDevice, unix.S_IFBLK: sandbox.TypeDevice, unix.S_IFIFO: sandbox.TypePipe, unix.S_IFSOCK: sandbox.TypeSocket,
	}[mode&unix.S_IFMT]
}
