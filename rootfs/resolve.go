package rootfs

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"syscall"

	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// maxSymlinks is how many Linux follows in one path.
const maxSymlinks = 40

// step is one component of a path with no symlinks in it.
type step struct {
	name string
	node *ext4.Node // nil if it does not exist
}

// trail leads from the root, its first step, to a file.
type trail []step

func (t trail) node() *ext4.Node { return t[len(t)-1].node }

func (t trail) child(name string) trail {
	var node *ext4.Node
	if dir := t.node(); dir != nil {
		node = dir.Children[name]
	}
	return append(t, step{name, node})
}

func (t trail) String() string {
	var b strings.Builder
	for _, s := range t[1:] {
		b.WriteByte('/')
		b.WriteString(s.name)
	}
	return path.Clean("/" + b.String())
}

// resolve follows name as a process whose root is root would, so that no
// symlink and no ".." leads outside. What is missing it takes for directories.
// It adds the length of each symlink that it follows to followed.
func resolve(root *ext4.Node, name string, followed *int64) (trail, error) {
	t := append(make(trail, 0, 12), step{node: root})
	for links := 0; name != ""; {
		var part string
		switch part, name, _ = strings.Cut(name, "/"); part {
		case "", ".":
			continue
		case "..":
			t = t[:max(1, len(t)-1)]
			continue
		}
		t = t.child(part)
		n := t.node()
		if n == nil || n.Mode.Type() != fs.ModeSymlink {
			continue
		}
		if links++; links > maxSymlinks {
			return nil, fmt.Errorf("following %q: %w", t, syscall.ELOOP)
		}
		*followed += int64(len(n.Target))
		t, name = t[:len(t)-1], n.Target+"/"+name
		if path.IsAbs(name) {
			t = t[:1]
		}
	}
	return t, nil
}

// locate is resolve, but leaves a symlink at the end of name alone.
func locate(root *ext4.Node, name string, followed *int64) (trail, error) {
	dir, base := path.Split(path.Clean("/" + name))
	t, err := resolve(root, dir, followed)
	if err != nil || base == "" {
		return t, err
	}
	return t.child(base), nil
}
