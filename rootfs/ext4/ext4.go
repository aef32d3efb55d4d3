// Package ext4 writes ext4 filesystems into plain files, with no privileges.
//
// File contents are stored first, as they arrive and in any order. The tree
// that names them comes last, and only then is the filesystem's size decided.
// The same calls give the same bytes. Contents start on a 4 KiB boundary, and
// every byte that the filesystem does not use is zero.
package ext4

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Limits of the filesystems that this package writes.
const (
	MaxName   = 255       // bytes in a file name
	MaxTarget = 4095      // bytes in a symlink's target
	MaxLinks  = 65000     // names of one file
	MaxData   = 256 << 30 // bytes stored in files and directories
	MinSize   = 8 << 20   // least EmptyOptions.Size
	MaxSize   = 8 << 40   // most EmptyOptions.Size or Options.Free
)

const blockSize = 4096

var le = binary.LittleEndian

// Node is a file of any type. The same Node under several names is a hard link.
type Node struct {
	Mode         fs.FileMode // type, permissions, setuid, setgid and sticky
	UID, GID     uint32
	Major, Minor uint32            // of a device
	ModTime      time.Time         // clamped to the years 1901 to 2446; the zero Time is 1970
	Xattrs       map[string]string // as getxattr(2) gives them
	Target       string            // of a symlink
	Content      *Content          // of a regular file; nil if it is empty
	Children     map[string]*Node  // of a directory
}

// Validate reports whether ext4 can hold n itself, whatever its children.
func (n *Node) Validate() error {
	if _, ok := typeOf(n.Mode); !ok {
		return fmt.Errorf("ext4 has no file type for mode %v", n.Mode)
	}
	if n.Mode.Type() == fs.ModeSymlink && (n.Target == "" || len(n.Target) > MaxTarget || strings.Contains(n.Target, "\x00")) {
		return fmt.Errorf("a symlink's target must be 1 to %d bytes with no NUL, and this one has %d", MaxTarget, len(n.Target))
	}
	if n.Mode&fs.ModeDevice != 0 && (n.Major >= 1<<12 || n.Minor >= 1<<20) {
		return fmt.Errorf("device number %d:%d is out of Linux's range", n.Major, n.Minor)
	}
	_, _, err := placeXattrs(n.Xattrs)
	return err
}

// Options say what a filesystem has beyond its files. With none set it is as
// small as can be, for mounting read-only.
type Options struct {
	// Free is the least space left for writing, with inodes to match.
	Free int64
	// Journal keeps the filesystem whole when its machine stops without warning.
	Journal bool
}

// EmptyOptions describe an empty filesystem.
type EmptyOptions struct {
	Size     int64 // of the whole filesystem
	Journal  bool
	UID, GID uint32 // of the root directory
}

// WriteEmpty replaces path with an empty filesystem. The file is sparse: for 8
// GiB it occupies 32 KiB, and a guest that mounts it has nothing to initialise.
func WriteEmpty(path string, opts EmptyOptions) error {
	if opts.Size < MinSize || opts.Size > MaxSize {
		return fmt.Errorf("a disk of %s is out of range: give between %s and %s",
			units.FormatSize(opts.Size), units.FormatSize(MinSize), units.FormatSize(MaxSize))
	}
	return atomicfile.Write(path, func(f *os.File) error {
		w := newWriter(f, Options{Journal: opts.Journal}, blocksFor(opts.Size))
		w.fixedBlocks = blocksFor(opts.Size)
		_, err := w.Finish(&Node{Mode: fs.ModeDir | 0o755, UID: opts.UID, GID: opts.GID})
		return err
	})
}

func blocksFor(bytes int64) uint32 { return uint32(ceilDiv(bytes, blockSize)) }

func ceilDiv[T int | int64 | uint32](n, d T) T { return (n + d - 1) / d }
