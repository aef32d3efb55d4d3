package rootfs

import (
	"fmt"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// maxFollowed bounds time: each entry can lead through forty links of 4 KiB.
const maxFollowed = 256 << 20

// usage is how much of each limit an image has used.
type usage struct {
	files, entries int
	metadata       int64
	streamed       int64 // bytes of tar
	followed       int64 // bytes of symlinks
	content        int64 // bytes of files, which sparse ones make more than streamed
}

func (u *usage) check() error {
	switch {
	case u.files > MaxFiles:
		return fmt.Errorf("the image is %w of %d files", ErrLimit, MaxFiles)
	case u.entries > MaxEntries:
		return fmt.Errorf("the layers are %w of %d entries", ErrLimit, MaxEntries)
	case u.metadata > MaxMetadata:
		return fmt.Errorf("the image is %w of %s of names, symlinks and extended attributes", ErrLimit, units.FormatSize(MaxMetadata))
	case u.followed > maxFollowed:
		return fmt.Errorf("the layers are %w of %s of symlinks followed", ErrLimit, units.FormatSize(maxFollowed))
	case max(u.streamed, u.content) > MaxUnpacked:
		return fmt.Errorf("the layers are %w of %s unpacked", ErrLimit, units.FormatSize(MaxUnpacked))
	}
	return nil
}

func errLongPath() error { return fmt.Errorf("its path is %w of %d bytes", ErrLimit, MaxPath) }

// metadataSize counts an attribute at about what it costs in memory.
func metadataSize(n *ext4.Node) int64 {
	size := len(n.Target)
	if len(n.Xattrs) > 0 {
		size += 256 // the smallest map
	}
	for name, value := range n.Xattrs {
		size += 128 + len(name) + len(value)
	}
	return int64(size)
}
