package yamlfile

import (
	"fmt"

	"go.yaml.in/yaml/v3"
)

// MaxExpanded bounds a file's values once each alias stands for its anchor's.
const MaxExpanded = 1 << 20

// expansion measures a document without expanding it.
type expansion struct {
	file  string
	total int
	// anchors holds the size of each anchored value that has been measured.
	anchors map[*yaml.Node]int
}

func checkExpansion(file string, root *yaml.Node) error {
	return (&expansion{file: file, anchors: map[*yaml.Node]int{}}).add(root)
}

func (e *expansion) add(n *yaml.Node) error {
	before := e.total
	size, measured := e.anchors[n.Alias]
	if n.Alias != nil && !measured {
		return &Error{File: e.file, Line: n.Line, Err: fmt.Errorf("*%s is inside the value that it names: write that value out", n.Value)}
	}
	if e.total += 1 + len(n.Value) + size; e.total > MaxExpanded {
		return &Error{File: e.file, Line: n.Line, Err: fmt.Errorf("aliases expand the file past the limit of %d MiB: use fewer, or a smaller anchor", MaxExpanded>>20)}
	}
	for _, child := range n.Content {
		if err := e.add(child); err != nil {
			return err
		}
	}
	if n.Anchor != "" {
		e.anchors[n] = e.total - before
	}
	return nil
}
