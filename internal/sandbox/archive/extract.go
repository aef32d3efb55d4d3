package archive

import (
	"archive/tar"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Limits bound what one archive may make. A zero field takes its default.
type Limits struct {
	Entries int   // default 1,000,000
	Bytes   int64 // of file contents; default 64 GiB
}

const (
	maxPath = 4096
	// maxDirNames bounds the memory for the directories that have been made.
	maxDirNames = 128 << 20
)

// Errors that callers can tell apart.
var (
	ErrUnsafe = errors.New("it leads outside the destination")
	ErrLimit  = errors.New("over the limit")
)

var errSpecial = errors.New("a device or a pipe has that name: name a file, or - for a tar on stdout")

// Extract unpacks a tar into dir, which it makes if need be.
//
// It writes nothing outside dir and nothing through a symlink, whether that came
// from the archive or was there before. A file is replaced only by a whole one,
// and a directory never. Everything made belongs to the caller and heeds the
// umask; setuid bits, devices and FIFOs are left out.
func Extract(r io.Reader, dir string, limits Limits) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	return extract(r, dir, ".", ".", limits)
}

// Copy is Extract for a tar whose one top entry is name, placed as cp would:
// inside dest if that is a directory or ends with a slash, and otherwise at
// dest. Any other top entry is refused, so a guest that was asked for one file
// cannot plant another beside it.
func Copy(r io.Reader, name, dest string, limits Limits) error {
	if name == "." || name == "/" {
		return Extract(r, dest, limits)
	}
	if !filepath.IsLocal(name) || strings.Contains(name, "/") {
		return fmt.Errorf("%q is not a file's name", name)
	}
	if strings.HasSuffix(dest, "/") {
		if err := os.MkdirAll(dest, 0o777); err != nil {
			return err
		}
	}
	if info, err := os.Stat(dest); err == nil && info.IsDir() {
		return extract(r, dest, name, name, limits)
	}
	// Such as /dev/stdout, which root could otherwise replace for the whole host.
	if _, err := os.Readlink(dest); err == nil && filepath.Dir(dest) == "/dev" {
		return fmt.Errorf("%s: %w", dest, errSpecial)
	}
	return extract(r, filepath.Dir(dest), name, filepath.Base(dest), limits)
}

type extractor struct {
	root     *os.Root
	from, to string // the archive's top entry, and its name in root
	limits   Limits

	entries         int
	bytes, dirNames int64
	dirs            map[string]bool // known to be directories; true for those that we made
	finish          []dirAttrs
}

// dirAttrs are set last, since a directory's contents would undo or be stopped by them.
type dirAttrs struct {
	name    string
	mode    fs.FileMode
	modTime time.Time
}

func extract(r io.Reader, dir, from, to string, limits Limits) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	x := &extractor{
		root: root, from: from, to: to, dirs: map[string]bool{".": false},
		limits: Limits{cmp.Or(limits.Entries, 1_000_000), cmp.Or(limits.Bytes, 64*units.GiB)},
	}
	in := tar.NewReader(r)
	for {
		hdr, err := in.Next()
		if errors.Is(err, io.EOF) {
			return x.finishDirs()
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fmt.Errorf("reading the archive: %w", err)
		}
		if err := x.add(hdr, in); err != nil {
			return fmt.Errorf("extracting %.300q: %w", hdr.Name, withoutPath(err))
		}
	}
}

// withoutPath drops the unquoted name, which the guest chose, from an error.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return withoutPath(pathErr.Err)
	}
	if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
		return withoutPath(linkErr.Err)
	}
	return err
}

func (x *extractor) add(hdr *tar.Header, content io.Reader) error {
	if err := x.count(hdr.Size); err != nil || hdr.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	name, err := x.place(hdr.Name)
	if err != nil {
		return err
	}
	mode := fs.FileMode(hdr.Mode) & fs.ModePerm
	switch hdr.Typeflag {
	case tar.TypeDir:
		err := x.makeDir(name)
		if err == nil && x.dirs[name] {
			x.dirNames += int64(len(name))
			x.finish = append(x.finish, dirAttrs{strings.Clone(name), mode, hdr.ModTime})
		}
		return err
	case tar.TypeReg, tar.TypeGNUSparse:
		return x.replace(name, func(temp string) error { return x.writeFile(temp, mode, hdr.ModTime, content) })
	case tar.TypeSymlink:
		return x.replace(name, func(temp string) error { return x.root.Symlink(hdr.Linkname, temp) })
	case tar.TypeLink:
		target, err := x.place(hdr.Linkname)
		if err != nil {
			return err
		}
		return x.replace(name, func(temp string) error { return x.root.Link(target, temp) })
	}
	return nil
}

// count charges the limits for one more entry.
func (x *extractor) count(size int64) error {
	x.entries++
	if x.entries > x.limits.Entries || x.dirNames > maxDirNames {
		return fmt.Errorf("the archive is %w of %d entries, or of %s of directory names", ErrLimit, x.limits.Entries, units.FormatSize(maxDirNames))
	}
	if size > x.limits.Bytes-x.bytes {
		return fmt.Errorf("the archive is %w of %s", ErrLimit, units.FormatSize(x.limits.Bytes))
	}
	x.bytes += max(size, 0)
	return nil
}

// place returns where in root a name of the archive goes, once all that leads
// there is a true directory.
func (x *extractor) place(name string) (string, error) {
	if len(name) > maxPath {
		return "", fmt.Errorf("its path is %w of %d bytes", ErrLimit, maxPath)
	}
	if !filepath.IsLocal(name) {
		return "", ErrUnsafe
	}
	if name = path.Clean(name); x.from != "." {
		rest, inside := strings.CutPrefix(name+"/", x.from+"/")
		if !inside {
			return "", ErrUnsafe
		}
		name = path.Join(x.to, rest)
	}
	return name, x.makeParents(name)
}

func (x *extractor) makeParents(name string) error {
	parent := path.Dir(name)
	if _, known := x.dirs[parent]; known {
		return nil
	}
	if err := cmp.Or(x.count(0), x.makeParents(parent)); err != nil {
		return err
	}
	return x.makeDir(parent)
}

func (x *extractor) makeDir(name string) error {
	if _, known := x.dirs[name]; known {
		return nil
	}
	made := x.root.Mkdir(name, 0o777)
	if made != nil {
		info, err := x.root.Lstat(name)
		switch {
		case err != nil:
			return made
		case info.Mode().Type() == fs.ModeSymlink:
			return fmt.Errorf("%q is a symlink, so perhaps %w", name, ErrUnsafe)
		case !info.IsDir():
			return fmt.Errorf("%q exists and is not a directory", name)
		}
	}
	x.dirs[strings.Clone(name)] = made == nil
	x.dirNames += int64(len(name))
	return nil
}

// replace has create make a file under another name, and then moves it to name.
func (x *extractor) replace(name string, create func(temp string) error) error {
	if info, err := x.root.Lstat(name); err == nil && info.IsDir() {
		return errors.New("a directory has that name")
	} else if err == nil && info.Mode()&^fs.ModeSymlink&fs.ModeType != 0 {
		return errSpecial
	}
	temp := path.Join(path.Dir(name), ".partial-"+rand.Text())
	// Also needed after a rename between two links to one file, which does nothing.
	defer x.root.Remove(temp) //nolint:errcheck // it is gone once renamed
	if err := create(temp); err != nil {
		return err
	}
	return x.root.Rename(temp, name)
}

func (x *extractor) writeFile(name string, mode fs.FileMode, modTime time.Time, content io.Reader) error {
	f, err := x.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	if err := cmp.Or(err, f.Close()); err != nil {
		return err
	}
	return x.root.Chtimes(name, time.Time{}, modTime)
}

func (x *extractor) finishDirs() error {
	// Children first: a parent may be about to lose its search permission.
	slices.SortStableFunc(x.finish, func(a, b dirAttrs) int { return cmp.Compare(b.name, a.name) })
	for _, d := range x.finish {
		info, err := x.root.Lstat(d.name)
		if err == nil { // it was made with all that the umask allows
			err = cmp.Or(x.root.Chtimes(d.name, time.Time{}, d.modTime), x.root.Chmod(d.name, d.mode&info.Mode().Perm()))
		}
		if err != nil {
			return fmt.Errorf("finishing %.300q: %w", d.name, withoutPath(err))
		}
	}
	return nil
}
