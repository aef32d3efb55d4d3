package files

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// read goes on to the end, since files in /proc do not know their size.
func (r *request) read() error {
	f, err := os.OpenFile(r.Path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	go func() {
		_, _, _ = r.Receive() // it returns when the stream ends, which a waiting read must too
		f.Close()
	}()
	if r.Offset != 0 {
		if _, err := f.Seek(r.Offset, io.SeekStart); err != nil {
			return err
		}
	}
	buf := wire.Buffers.Get().(*[wire.Chunk]byte)
	defer wire.Buffers.Put(buf)
	_, err = io.CopyBuffer(r.Writer(wire.KindData), io.LimitReader(f, cmp.Or(r.Length, math.MaxInt64)), buf[:])
	return err
}

// target is the file that opening the path leads to.
func (r *request) target() string {
	target, _ := filepath.EvalSymlinks(r.Path) // some links in /proc lead to no path
	return cmp.Or(target, r.Path)
}

// write changes a file in place, as a program would, so that those who watch it
// or hold it open see the change.
func (r *request) write() (wire.Record, error) {
	for _, x := range append(r.Xattrs, wire.Xattr{Name: cmp.Or(r.DropXattrs, wire.UserXattrs)}) {
		if !strings.HasPrefix(x.Name, wire.UserXattrs) {
			return nil, wire.Invalidf("the attribute %q does not start with %q", x.Name, wire.UserXattrs)
		}
	}
	// A source that fails at once must leave the file as it was.
	kind, data, err := r.Receive()
	if err != nil {
		return nil, err
	}
	f, err := r.openForWriting()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	for err == nil && kind == wire.KindData {
		if _, err = f.Write(data); err == nil {
			kind, data, err = r.Receive()
		}
	}
	if err == nil {
		err = r.label(f)
	}
	if err = cmp.Or(err, f.Close()); err != nil {
		return nil, err
	}
	return r.stat(r.Path)
}

func (r *request) openForWriting() (*os.File, error) {
	flags := os.O_WRONLY | unix.O_NONBLOCK | unix.O_NOCTTY | os.O_TRUNC
	if r.Append {
		flags = flags&^os.O_TRUNC | os.O_APPEND
	}
	f, err := os.OpenFile(r.Path, flags, 0)
	missing := errors.Is(err, fs.ErrNotExist)
	if missing {
		if err := MakeDirs(r.user, filepath.Dir(r.Path)); err != nil {
			return nil, err
		}
		f, err = os.OpenFile(r.Path, flags|os.O_CREATE, fs.FileMode(cmp.Or(r.Mode, 0o644)).Perm())
	}
	if err != nil || !missing && !r.Chown {
		return f, err
	}
	if err := f.Chown(int(r.user.UID), int(r.user.GID)); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// label sets the mode and the attributes. It skips what would change nothing,
// since each call is an event to a watcher.
func (r *request) label(f *os.File) error {
	fd := int(f.Fd())
	var st unix.Stat_t
	if r.Mode != 0 && (unix.Fstat(fd, &st) != nil || st.Mode&0o7777 != r.Mode) {
		if err := unix.Fchmod(fd, r.Mode); err != nil {
			return &fs.PathError{Op: "chmod", Path: r.Path, Err: err}
		}
	}
	if r.DropXattrs != "" {
		for _, x := range Xattrs(r.target(), r.DropXattrs) {
			if err := unix.Fremovexattr(fd, x.Name); err != nil {
				return fmt.Errorf("removing the attribute %s of %s: %w", x.Name, r.Path, err)
			}
		}
	}
	for _, x := range r.Xattrs {
		if err := unix.Fsetxattr(fd, x.Name, []byte(x.Value), 0); err != nil {
			return wire.Invalidf("setting the attribute %s of %s (a file has room for about 4 KiB of them): %s", x.Name, r.Path, err.Error())
		}
	}
	return nil
}
