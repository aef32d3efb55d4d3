package rootfs

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"

	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// place is a name in a directory.
type place struct {
	dir  *ext4.Node
	name string
}

// flattener applies layers to a tree in memory whose contents are in store.
type flattener struct {
	root  *ext4.Node
	store *ext4.Writer
	warn  func(string)
	used  usage

	// upper holds what the current layer made or wrote under, which its own
	// whiteouts spare. It is nil for the first layer, which made everything.
	upper map[place]struct{}
	// purged holds the directories that have nothing left of earlier layers, so
	// that repeated whiteouts cost nothing.
	purged map[*ext4.Node]bool

	extraLinks map[*ext4.Node]int               // names beyond a file's first
	digests    map[*ext4.Node][sha256.Size]byte // nil unless an inventory is wanted
	dropped    map[string]bool                  // extended attributes already warned of
}

func newFlattener(store *ext4.Writer, opts Options) *flattener {
	f := &flattener{
		root: impliedDir(), store: store, warn: opts.Warn,
		extraLinks: map[*ext4.Node]int{}, dropped: map[string]bool{},
	}
	if f.warn == nil {
		f.warn = func(string) {}
	}
	if opts.Inventory {
		f.digests = map[*ext4.Node][sha256.Size]byte{}
	}
	return f
}

func impliedDir() *ext4.Node {
	return &ext4.Node{Mode: fs.ModeDir | 0o755, Children: map[string]*ext4.Node{}}
}

func (f *flattener) flatten(ctx context.Context, layers []Layer) error {
	if len(layers) > MaxLayers {
		return fmt.Errorf("the image has %d layers, %w of %d", len(layers), ErrLimit, MaxLayers)
	}
	for i, layer := range layers {
		if i > 0 || len(f.root.Children) > 0 {
			f.upper, f.purged = map[place]struct{}{}, map[*ext4.Node]bool{}
		}
		if err := readLayer(ctx, layer, func(r io.Reader) error { return f.applyLayer(ctx, r) }); err != nil {
			return fmt.Errorf("layer %d of %d: %w", i+1, len(layers), err)
		}
	}
	f.upper, f.purged = nil, nil
	return ctx.Err()
}

func (f *flattener) applyLayer(ctx context.Context, r io.Reader) error {
	r = watchedReader{r, func(p []byte) error {
		f.used.streamed += int64(len(p))
		return f.used.check()
	}}
	archive := tar.NewReader(r)
	// A sparse file's holes come from the tar reader, not from r.
	content := watchedReader{archive, func([]byte) error { return ctx.Err() }}
	for {
		hdr, err := archive.Next()
		if errors.Is(err, io.EOF) {
			_, err := io.Copy(io.Discard, r)
			return err
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fmt.Errorf("reading the archive: %w", err)
		}
		f.used.entries++
		if err := f.apply(hdr, content); err != nil {
			return fmt.Errorf("%.300q: %w", hdr.Name, err)
		}
		if err := f.used.check(); err != nil {
			return err
		}
	}
}

func (f *flattener) apply(hdr *tar.Header, content io.Reader) error {
	if max(len(hdr.Name), len(hdr.Linkname)) > MaxPath {
		return errLongPath()
	}
	name := path.Clean("/" + hdr.Name)
	dir, base := path.Split(name)
	switch {
	case hdr.Typeflag == tar.TypeXGlobalHeader, strings.Contains(dir, "/"+whiteoutPrefix):
		return nil // about the archive, or AUFS's own directories
	case strings.HasPrefix(base, whiteoutPrefix):
		return f.whiteout(dir, base)
	case base == "" && hdr.Typeflag != tar.TypeDir:
		return errors.New("the root must be a directory")
	case base == "":
		// Its owner and mode are those of whatever directory was archived, and
		// would lock every other user out of the guest.
		f.root.ModTime = hdr.ModTime
		return nil
	}
	t, err := locate(f.root, name, &f.used.followed)
	if err != nil {
		return err
	}
	at, err := f.makeParents(t)
	if err != nil {
		return err
	}
	if hdr.Typeflag == tar.TypeLink {
		return f.hardLink(at, hdr.Linkname)
	}
	node, err := f.newNode(hdr)
	if err != nil {
		return err
	}
	if old := t.node(); old != nil && node.Mode.IsDir() {
		if old.Mode.IsDir() {
			f.used.metadata += metadataSize(node) - metadataSize(old)
			node.Children = old.Children
			*old = *node
			return nil
		}
		if old.Mode.Type() == fs.ModeSymlink {
			f.warn(fmt.Sprintf("a layer's directory %q replaces a symlink to %q, whose files are no longer under that name", t, old.Target))
		}
	}
	// The old file goes first, so that the new one can have its blocks.
	if err := f.remove(at); err != nil {
		return err
	}
	f.used.metadata += metadataSize(node)
	f.insert(at, node)
	if node.Mode.IsRegular() {
		return f.storeContent(node, content, hdr.Size)
	}
	return nil
}

// makeParents creates the directories that t lacks, marks all of t as this
// layer's, and returns the place of its last step.
func (f *flattener) makeParents(t trail) (at place, err error) {
	length := 0
	for i := 1; i < len(t); i++ {
		at = place{t[i-1].node, t[i].name}
		length += 1 + len(at.name)
		switch {
		case length > MaxPath:
			return at, errLongPath()
		case len(at.name) > ext4.MaxName:
			return at, fmt.Errorf("a name of %d bytes is %w of %d", len(at.name), ErrLimit, ext4.MaxName)
		case strings.HasPrefix(at.name, whiteoutPrefix):
			return at, fmt.Errorf("a symlink leads it under %q, a name that is reserved for whiteouts", at.name)
		case !at.dir.Mode.IsDir():
			return at, fmt.Errorf("its parent %q is not a directory", t[:i])
		}
		if t[i].node == nil && i < len(t)-1 {
			t[i].node = impliedDir()
			f.insert(at, t[i].node)
		}
		f.markUpper(at)
	}
	return at, nil
}

func (f *flattener) markUpper(at place) {
	if _, marked := f.upper[at]; !marked && f.upper != nil {
		f.upper[place{at.dir, strings.Clone(at.name)}] = struct{}{}
	}
}

// insert fills an empty place.
func (f *flattener) insert(at place, node *ext4.Node) {
	// A copy, or the name would keep the whole tar header in memory.
	at.dir.Children[strings.Clone(at.name)] = node
	f.markUpper(at)
	f.used.files++
	f.used.metadata += int64(len(at.name))
}

// remove empties a place, and erases the contents that lose their last name.
func (f *flattener) remove(at place) error {
	node := at.dir.Children[at.name]
	if node == nil {
		return nil
	}
	for name := range node.Children {
		if err := f.remove(place{node, name}); err != nil {
			return err
		}
	}
	delete(at.dir.Children, at.name)
	delete(f.upper, at)
	f.used.files--
	f.used.metadata -= int64(len(at.name))
	if f.extraLinks[node] > 0 {
		f.extraLinks[node]--
		return nil
	}
	delete(f.extraLinks, node)
	delete(f.digests, node)
	delete(f.purged, node)
	f.used.metadata -= metadataSize(node)
	return f.store.Discard(node.Content)
}

// hardLink takes nothing from the link's own header: the file has one owner and mode.
func (f *flattener) hardLink(at place, target string) error {
	t, err := locate(f.root, target, &f.used.followed)
	if err != nil {
		return err
	}
	node := t.node()
	if node == nil {
		return fmt.Errorf("it is a hard link to %q, which does not exist", target)
	}
	if node.Mode.IsDir() {
		return fmt.Errorf("it is a hard link to %q, which is a directory", target)
	}
	f.extraLinks[node]++ // first, since the name replaced may be the file's only one
	if err := f.remove(at); err != nil {
		return err
	}
	f.insert(at, node)
	return nil
}

func (f *flattener) whiteout(dir, marker string) error {
	t, err := resolve(f.root, dir, &f.used.followed)
	if err != nil || t.node() == nil || f.upper == nil {
		return err
	}
	if marker == opaqueMarker {
		return f.removeLowerChildren(t.node())
	}
	return f.removeLower(place{t.node(), strings.TrimPrefix(marker, whiteoutPrefix)})
}

// removeLower removes what earlier layers put at or under a place, so that a
// whiteout means the same wherever in its layer it comes.
func (f *flattener) removeLower(at place) error {
	if _, ours := f.upper[at]; ours {
		return f.removeLowerChildren(at.dir.Children[at.name])
	}
	return f.remove(at)
}

func (f *flattener) removeLowerChildren(dir *ext4.Node) error {
	if len(dir.Children) == 0 || f.purged[dir] {
		return nil
	}
	f.purged[dir] = true
	for name := range dir.Children {
		if err := f.removeLower(place{dir, name}); err != nil {
			return err
		}
	}
	return nil
}

func (f *flattener) storeContent(node *ext4.Node, r io.Reader, size int64) (err error) {
	// The header's word is enough to refuse a bomb before any of it is inflated.
	f.used.content += min(size, MaxUnpacked+1)
	if err := f.used.check(); err != nil {
		return err
	}
	if f.digests == nil {
		node.Content, err = f.store.Store(r, size)
		return err
	}
	hash := sha256.New()
	node.Content, err = f.store.Store(io.TeeReader(r, hash), size)
	f.digests[node] = [sha256.Size]byte(hash.Sum(nil))
	return err
}
