package rootfs

import (
	"cmp"
	"context"
	"os"

	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// Append adds layers, in place, to a filesystem that Write made with no free
// space, and that only Append has written to since. The result is, byte for byte,
// what Write makes of all the layers, but the earlier ones are not read again.
// It is not flushed, and after a failure it may be of no use.
//
// The limits on layers, entries and unpacked bytes hold for each call.
func Append(ctx context.Context, path string, layers []Layer) (err error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, file.Close()) }()
	store, root, err := ext4.Reopen(file)
	if err != nil {
		return err
	}
	f := newFlattener(store, Options{})
	f.root = root
	f.takeStock(root, map[*ext4.Node]bool{})
	if err := f.flatten(ctx, layers); err != nil {
		return err
	}
	_, err = store.Finish(root)
	return err
}

// takeStock counts what is under dir as if this flattener had put it there.
func (f *flattener) takeStock(dir *ext4.Node, seen map[*ext4.Node]bool) {
	for name, node := range dir.Children {
		f.used.files++
		f.used.metadata += int64(len(name))
		if seen[node] {
			f.extraLinks[node]++
			continue
		}
		seen[node] = true
		f.used.metadata += metadataSize(node)
		f.takeStock(node, seen)
	}
}
