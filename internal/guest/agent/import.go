package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/account"
	"github.com/sbxkit/sbxkit/internal/guest/agent/files"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

func (a *agent) importTree(c *call, request wire.Import) (wire.Record, error) {
	owner, err := account.Find(request.User)
	if err != nil {
		return nil, err
	}
	im := importer{call: c, owner: owner, target: request.Path}
	if strings.HasSuffix(im.target, "/") {
		if err := files.MakeDirs(im.owner, filepath.Clean(im.target)); err != nil {
			return nil, err
		}
	}
	info, err := os.Stat(im.target)
	im.rename = err != nil || !info.IsDir()
	for {
		kind, payload, err := c.Receive()
		if err != nil {
			return nil, err
		}
		if kind == wire.KindEnd {
			return nil, im.finishDirs()
		}
		var entry wire.Entry
		if err := wire.Decode(payload, &entry); err != nil {
			return nil, err
		}
		if err := im.add(&entry); err != nil {
			return nil, fmt.Errorf("copying %s: %w", entry.Path, err)
		}
	}
}

type importer struct {
	*call
	owner  wire.Account
	target string
	// With rename, top is the first entry's name, for which target stands.
	rename bool
	top    string
	dirs   []wire.Entry // made by us, with their final paths
}

func (im *importer) place(name string) (string, error) {
	name = strings.TrimPrefix(filepath.Join("/", name), "/")
	if !im.rename {
		return filepath.Join(im.target, name), nil
	}
	top, rest, _ := strings.Cut(name, "/")
	if im.top == "" {
		im.top = top
	}
	if top != im.top {
		return "", wire.Invalidf("%s is not a directory: end it with / to make one", im.target)
	}
	return filepath.Join(im.target, rest), nil
}

func (im *importer) add(entry *wire.Entry) error {
	if im.rename && filepath.Clean(entry.Path) == "." {
		im.rename = false // the entries are a directory's contents
	}
	path, err := im.place(entry.Path)
	if err != nil {
		return err
	}
	if entry.Mode&unix.S_IFMT == unix.S_IFDIR {
		if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
			im.dirs = append(im.dirs, wire.Entry{Path: path, Mode: entry.Mode, ModTime: entry.ModTime})
		}
		return files.MakeDirs(im.owner, path)
	}
	if err := files.MakeDirs(im.owner, filepath.Dir(path)); err != nil {
		return err
	}
	// The old file stays until the new one is whole.
	next := filepath.Join(filepath.Dir(path), fmt.Sprintf(".sbx-copy-%p", im))
	defer os.Remove(next)
	if err := im.create(next, entry); err != nil {
		return err
	}
	if err := errors.Join(os.Lchown(next, int(im.owner.UID), int(im.owner.GID)), finish(next, entry)); err != nil {
		return err
	}
	return unix.Rename(next, path)
}

func (im *importer) create(path string, entry *wire.Entry) error {
	switch kind := entry.Mode & unix.S_IFMT; {
	case entry.HardLink:
		first, err := im.place(entry.Link)
		if err != nil {
			return err
		}
		return unix.Link(first, path)
	case kind == unix.S_IFLNK:
		return unix.Symlink(entry.Link, path)
	case kind != unix.S_IFREG:
		return unix.Mknod(path, entry.Mode, int(unix.Mkdev(entry.Major, entry.Minor)))
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return errors.Unwrap(err)
	}
	return errors.Join(im.CopyData(f, entry.Size), f.Close())
}

// finishDirs comes last, since filling a directory changes its time.
func (im *importer) finishDirs() (err error) {
	for _, dir := range slices.Backward(im.dirs) {
		err = errors.Join(err, finish(dir.Path, &dir))
	}
	return err
}

func finish(path string, entry *wire.Entry) error {
	if entry.HardLink {
		return nil
	}
	if entry.Mode&unix.S_IFMT != unix.S_IFLNK {
		if err := unix.Chmod(path, entry.Mode&0o7777); err != nil {
			return err
		}
	}
	modified := unix.Timespec{Sec: entry.ModTime}
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{modified, modified}, unix.AT_SYMLINK_NOFOLLOW)
}
