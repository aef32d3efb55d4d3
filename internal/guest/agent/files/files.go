// Package files serves the operations on paths, which need no program in the image.
package files

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/account"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// request is an operation being served. Its paths are clean and absolute.
type request struct {
	*wire.Messages
	*wire.PathRequest
	user          wire.Account
	users, groups account.Names
}

// Serve carries out op, and returns its result.
func Serve(op wire.Op, m *wire.Messages, args *wire.PathRequest) (result wire.Record, err error) {
	r := &request{Messages: m, PathRequest: args}
	if r.user, err = account.Find(r.User); err != nil {
		return nil, err
	}
	if r.Path, err = r.resolve(r.Path); err != nil {
		return nil, err
	}
	r.users, r.groups = account.ReadNames()
	if r.Restricted {
		restore, err := actAs(r.user)
		defer restore()
		if err != nil {
			return nil, err
		}
	}
	if result, err = r.serve(op); errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EBUSY) || errors.Is(err, unix.ENXIO) {
		err = wire.Invalidf("%w", err)
	}
	return result, err
}

func (r *request) serve(op wire.Op) (wire.Record, error) {
	switch op {
	case wire.OpList:
		return nil, r.list(r.Path, max(r.Depth, 1))
	case wire.OpMkdir:
		return r.mkdir()
	case wire.OpMove:
		return r.move()
	case wire.OpRemove:
		return nil, r.remove()
	case wire.OpWatch:
		return nil, r.watch()
	case wire.OpRead:
		return nil, r.read()
	case wire.OpWrite:
		return r.write()
	}
	return r.stat(r.Path)
}

func (r *request) resolve(path string) (string, error) {
	if path == "" {
		return "", wire.Invalidf("the path is empty")
	}
	if rest, inHome := wire.CutHome(path); inHome {
		path = r.user.Home + rest
	}
	return filepath.Join("/", path), nil
}

// actAs gives the calling goroutine a user's permissions on files, in place of root's.
func actAs(user wire.Account) (restore func(), err error) {
	groups := make([]int, len(user.Groups))
	for i, id := range user.Groups {
		groups[i] = int(id)
	}
	// Unlike package syscall's, these calls change one thread.
	runtime.LockOSThread()
	return func() {
		if errors.Join(unix.Setfsuid(0), unix.Setfsgid(0), unix.Setgroups(nil)) == nil {
			runtime.UnlockOSThread()
		}
	}, errors.Join(unix.Setgroups(groups), unix.Setfsgid(int(user.GID)), unix.Setfsuid(int(user.UID)))
}

// MakeDirs makes a directory and its parents where they are missing, for owner.
func MakeDirs(owner wire.Account, dir string) error {
	info, err := os.Stat(dir)
	switch {
	case err == nil && !info.IsDir():
		return &fs.PathError{Op: "mkdir", Path: dir, Err: unix.ENOTDIR}
	case !errors.Is(err, fs.ErrNotExist):
		return err
	}
	if err := MakeDirs(owner, filepath.Dir(dir)); err != nil {
		return err
	}
	if err := makeDir(owner, dir); !errors.Is(err, fs.ErrExist) { // another request may be making it too
		return err
	}
	return nil
}

func makeDir(owner wire.Account, dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	return os.Chown(dir, int(owner.UID), int(owner.GID))
}

func (r *request) mkdir() (wire.Record, error) {
	err := MakeDirs(r.user, filepath.Dir(r.Path))
	if err == nil {
		err = makeDir(r.user, r.Path)
	}
	if err == nil && r.Mode != 0 {
		err = unix.Chmod(r.Path, r.Mode)
	}
	if err != nil {
		return nil, err
	}
	return r.stat(r.Path)
}

func (r *request) move() (wire.Record, error) {
	to, err := r.resolve(r.To)
	if err != nil {
		return nil, err
	}
	if _, err := os.Lstat(r.Path); err != nil {
		return nil, err
	}
	if err := MakeDirs(r.user, filepath.Dir(to)); err != nil {
		return nil, err
	}
	if err = unix.Rename(r.Path, to); errors.Is(err, unix.EXDEV) {
		err = moveAcross(r.Path, to)
	}
	if err != nil {
		return nil, &os.LinkError{Op: "moving", Old: r.Path, New: to, Err: err}
	}
	return r.stat(to)
}

// moveAcross removes the source only once its copy is whole and in place.
func moveAcross(from, to string) error {
	if inside, _ := filepath.Rel(from, to); filepath.IsLocal(inside) {
		return unix.EINVAL
	}
	staging, err := os.MkdirTemp(filepath.Dir(to), ".sbx-move-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staging)
	if err := CopyTree(from, staging+"/copy"); err != nil {
		return err
	}
	if err := unix.Rename(staging+"/copy", to); err != nil {
		return err
	}
	return os.RemoveAll(from)
}

func (r *request) remove() error {
	switch {
	case r.Path == "/":
		return wire.Invalidf("the root directory cannot be removed")
	case r.Recursive:
		return os.RemoveAll(r.Path)
	}
	return os.Remove(r.Path)
}
