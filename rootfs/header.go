package rootfs

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

const (
	xattrRecord = "SCHILY.xattr."
	// maxXattrWarnings bounds the output, and the memory of what was said.
	maxXattrWarnings = 10
)

// newNode returns the file that hdr describes, without its content.
func (f *flattener) newNode(hdr *tar.Header) (*ext4.Node, error) {
	for _, id := range [...]int64{int64(hdr.Uid), int64(hdr.Gid)} {
		if id < 0 || id >= math.MaxUint32 {
			return nil, fmt.Errorf("user or group id %d is out of Linux's range", id)
		}
	}
	n := &ext4.Node{
		Mode: hdr.FileInfo().Mode() &^ fs.ModeType, UID: uint32(hdr.Uid), GID: uint32(hdr.Gid),
		ModTime: hdr.ModTime, Xattrs: f.xattrs(hdr),
	}
	switch hdr.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
	case tar.TypeDir:
		n.Mode |= fs.ModeDir
		n.Children = map[string]*ext4.Node{}
	case tar.TypeSymlink:
		n.Mode, n.Target = fs.ModeSymlink|fs.ModePerm, strings.Clone(hdr.Linkname)
	case tar.TypeFifo:
		n.Mode |= fs.ModeNamedPipe
	case tar.TypeChar:
		n.Mode |= fs.ModeCharDevice
		fallthrough
	case tar.TypeBlock:
		n.Mode |= fs.ModeDevice
		// What 32 bits cannot hold stays out of range, for Validate to refuse.
		n.Major, n.Minor = uint32(min(uint64(hdr.Devmajor), math.MaxUint32)), uint32(min(uint64(hdr.Devminor), math.MaxUint32))
	default:
		return nil, fmt.Errorf("tar entries of type %q are not supported", hdr.Typeflag)
	}
	return n, n.Validate()
}

func (f *flattener) xattrs(hdr *tar.Header) (attrs map[string]string) {
	if len(hdr.PAXRecords) == 0 {
		return nil
	}
	for _, key := range slices.Sorted(maps.Keys(hdr.PAXRecords)) {
		name, ok := strings.CutPrefix(key, xattrRecord)
		switch {
		case !ok || name == "security.selinux": // a label of the machine that made the layer
		case ext4.SupportsXattr(name) && !strings.HasPrefix(name, "trusted.overlay."): // those would steer the guest's overlay
			if attrs == nil {
				attrs = map[string]string{}
			}
			attrs[strings.Clone(name)] = strings.Clone(hdr.PAXRecords[key])
		case !f.dropped[name] && len(f.dropped) < maxXattrWarnings:
			f.dropped[name] = true
			f.warn(fmt.Sprintf("leaving out the extended attribute %.300q, first seen on %.300q: a guest cannot use it", name, hdr.Name))
		}
	}
	return attrs
}

// headerOf is the reverse of newNode.
func headerOf(name string, n *ext4.Node) *tar.Header {
	hdr := &tar.Header{
		Name: name, Linkname: n.Target, Size: n.Content.Size(), Mode: int64(n.Mode.Perm()),
		Uid: int(n.UID), Gid: int(n.GID), ModTime: modTime(n), Devmajor: int64(n.Major), Devminor: int64(n.Minor),
	}
	for i, flag := range [...]fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if n.Mode&flag != 0 {
			hdr.Mode |= 0o1000 << i
		}
	}
	switch n.Mode.Type() {
	case fs.ModeDir:
		hdr.Typeflag = tar.TypeDir
	case fs.ModeSymlink:
		hdr.Typeflag = tar.TypeSymlink
	case fs.ModeNamedPipe:
		hdr.Typeflag = tar.TypeFifo
	case fs.ModeDevice | fs.ModeCharDevice:
		hdr.Typeflag = tar.TypeChar
	case fs.ModeDevice:
		hdr.Typeflag = tar.TypeBlock
	default:
		hdr.Typeflag = tar.TypeReg
	}
	for name, value := range n.Xattrs {
		if hdr.PAXRecords == nil {
			hdr.PAXRecords = map[string]string{}
		}
		hdr.PAXRecords[xattrRecord+name] = value
	}
	return hdr
}
