package files

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// OverlayXattrs starts the names of the attributes that overlayfs keeps for itself.
const OverlayXattrs = "trusted.overlay."

func (r *request) stat(path string) (*wire.FileInfo, error) {
	var st unix.Stat_t
	if err := unix.Lstat(path, &st); err != nil {
		return nil, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	info := &wire.FileInfo{
		Path: path, Mode: st.Mode, Size: st.Size, ModTime: st.Mtim.Nano(),
		UID: st.Uid, GID: st.Gid, Owner: r.users.Of(st.Uid), Group: r.groups.Of(st.Gid), Xattrs: Xattrs(path, wire.UserXattrs),
	}
	if st.Mode&unix.S_IFMT == unix.S_IFLNK {
		info.Link, _ = os.Readlink(path) // some in /proc cannot be read
		if target, err := filepath.EvalSymlinks(path); err == nil && unix.Stat(target, &st) == nil {
			info.Target, info.TargetMode = target, st.Mode
		}
	}
	return info, nil
}

// list sends a directory's contents in order of name, each directory before its own.
func (r *request) list(dir string, depth int) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := r.stat(filepath.Join(dir, entry.Name()))
		if err == nil {
			err = r.Send(wire.KindEntry, wire.Encode(info))
		}
		if err == nil && depth > 1 && info.Mode&unix.S_IFMT == unix.S_IFDIR {
			err = r.list(info.Path, depth-1)
		}
		// In a running guest, files come and go.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Xattrs returns a file's attributes whose names start with prefix. A filesystem
// without attributes gives none.
func Xattrs(path, prefix string) (found []wire.Xattr) {
	if size, _ := unix.Llistxattr(path, nil); size <= 0 {
		return nil
	}
	buf := make([]byte, 64<<10)
	size, _ := unix.Llistxattr(path, buf)
	for name := range strings.SplitSeq(string(buf[:max(size, 0)]), "\x00") {
		if !strings.HasPrefix(name, prefix) {
			continue
		}
		if size, err := unix.Lgetxattr(path, name, buf); err == nil {
			found = append(found, wire.Xattr{Name: name, Value: string(buf[:size])})
		}
	}
	return found
}
