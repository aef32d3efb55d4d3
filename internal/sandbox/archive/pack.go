// Package archive moves trees of files between the host and tar streams, for
// copying into and out of sandboxes. What it extracts comes from a guest, and
// is not trusted.
package archive

import (
	"archive/tar"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"
)

// Pack writes the file or directory at source to w as a tar whose top entry is
// called name. A symlink at source is followed, since the user named it; those
// below are stored as links. Sockets, FIFOs and devices are left out.
func Pack(w io.Writer, source, name string) error {
	source, err := filepath.EvalSymlinks(source)
	if err != nil {
		return err
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	dir, base := source, "."
	if info.Mode().IsRegular() {
		dir, base = filepath.Dir(source), filepath.Base(source)
	} else if !info.IsDir() {
		return fmt.Errorf("%s is neither a regular file nor a directory", source)
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	p := packer{out: tar.NewWriter(w), linked: map[[2]uint64]string{}}
	if err := p.add(root, base, name); err != nil {
		return fmt.Errorf("packing %s: %w", source, err)
	}
	return p.out.Close()
}

type packer struct {
	out    *tar.Writer
	linked map[[2]uint64]string // the first name of each file that has several
}

// add writes the entry base of dir under name.
func (p packer) add(dir *os.Root, base, name string) error {
	info, err := dir.Lstat(base)
	if err != nil {
		return err
	}
	hdr := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}
	switch info.Mode().Type() {
	case fs.ModeDir:
		return p.addDir(dir, base, hdr)
	case fs.ModeSymlink:
		hdr.Typeflag = tar.TypeSymlink
		if hdr.Linkname, err = dir.Readlink(base); err != nil {
			return err
		}
		return p.out.WriteHeader(hdr)
	case 0:
		return p.addFile(dir, base, hdr, info)
	}
	return nil
}

func (p packer) addDir(parent *os.Root, base string, hdr *tar.Header) error {
	dir, err := parent.OpenRoot(base)
	if err != nil {
		return err
	}
	defer dir.Close()
	entries, err := fs.ReadDir(dir.FS(), ".")
	if err != nil {
		return err
	}
	hdr.Typeflag, hdr.Name = tar.TypeDir, hdr.Name+"/"
	if err := p.out.WriteHeader(hdr); err != nil {
		return err
	}
	for _, entry := range entries {
		if err := p.add(dir, entry.Name(), path.Join(hdr.Name, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

func (p packer) addFile(dir *os.Root, base string, hdr *tar.Header, info fs.FileInfo) error {
	if st := info.Sys().(*syscall.Stat_t); st.Nlink > 1 {
		id := [2]uint64{st.Dev, st.Ino}
		if first, seen := p.linked[id]; seen {
			hdr.Typeflag, hdr.Linkname = tar.TypeLink, first
			return p.out.WriteHeader(hdr)
		}
		p.linked[id] = hdr.Name
	}
	f, err := dir.OpenFile(base, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	hdr.Typeflag, hdr.Size = tar.TypeReg, info.Size()
	if err := p.out.WriteHeader(hdr); err != nil {
		return err
	}
	if _, err := io.CopyN(p.out, f, hdr.Size); err != nil {
		return fmt.Errorf("copying %q: %w", hdr.Name, err)
	}
	return nil
}
