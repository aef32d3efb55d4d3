package yamlfile

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agext/levenshtein"
	"go.yaml.in/yaml/v3"
)

// maxErrors is how many mistakes one list or mapping reports before it stops.
const maxErrors = 10

// A Decoder stores a node's value. A plain error that it returns gets the
// node's place.
type Decoder func(Node) error

// Node is a value and its place in a file.
type Node struct {
	yaml *yaml.Node
	file string
	key  string
}

// Line is the line on which the value starts.
func (n Node) Line() int { return n.yaml.Line }

// IsList reports whether the value is a sequence.
func (n Node) IsList() bool { return n.yaml.Kind == yaml.SequenceNode }

// IsMap reports whether the value is a mapping.
func (n Node) IsMap() bool { return n.yaml.Kind == yaml.MappingNode }

// Errorf returns an *Error at the node's place.
func (n Node) Errorf(format string, args ...any) error {
	return &Error{File: n.file, Line: n.yaml.Line, Key: n.key, Err: fmt.Errorf(format, args...)}
}

// Decode runs decode on the node.
func (n Node) Decode(decode Decoder) error {
	err := decode(n)
	if _, placed := errors.AsType[*Error](err); err == nil || placed {
		return err
	}
	return n.Errorf("%w", err)
}

// Text returns a single value as it was written, so 1.10 and "no" stay as they are.
func (n Node) Text() (string, error) {
	switch {
	case n.yaml.Kind != yaml.ScalarNode:
		return "", n.Errorf("want a single value, not %s", n.kind())
	case n.yaml.Style&yaml.TaggedStyle != 0 && n.yaml.Tag != "!!str":
		return "", n.Errorf(`YAML reads %q as a tag: put a value that starts with "!" in quotes`, n.yaml.Tag)
	}
	return n.yaml.Value, nil
}

// Items decodes each item of a list. A single value is a list of one.
func (n Node) Items(decode Decoder) error {
	if !n.IsList() {
		return n.Decode(decode)
	}
	var errs []error
	for _, item := range n.yaml.Content {
		if err := n.child(item, n.key).Decode(decode); err != nil {
			if errs = append(errs, err); len(errs) == maxErrors {
				break
			}
		}
	}
	return errors.Join(errs...)
}

// Pairs calls each for every entry of a mapping, in the file's order.
func (n Node) Pairs(each func(key string, value Node) error) error {
	return n.pairs(func(key string) string { return key }, func(key, value Node) error {
		return value.Decode(func(value Node) error { return each(key.yaml.Value, value) })
	})
}

// pairs refuses two keys that have one identity.
func (n Node) pairs(identity func(string) string, each func(key, value Node) error) error {
	if !n.IsMap() {
		return n.Errorf(`want "key: value" pairs, not %s`, n.kind())
	}
	var errs []error
	lines := map[string]int{}
	for i := 0; i+1 < len(n.yaml.Content) && len(errs) < maxErrors; i += 2 {
		key := n.child(n.yaml.Content[i], n.key)
		name, err := key.Text()
		if first, seen := lines[identity(name)]; err == nil && seen {
			err = key.Errorf("%q is already set on line %d", name, first)
		} else if key.yaml.Tag == "!!merge" {
			err = key.Errorf(`merging with "<<" is not supported: write the keys out`)
		}
		if err == nil {
			lines[identity(name)] = key.Line()
			err = each(key, n.child(n.yaml.Content[i+1], strings.TrimPrefix(n.key+"."+name, ".")))
		}
		if err != nil {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func (n Node) child(node *yaml.Node, key string) Node {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	return Node{yaml: node, file: n.file, key: key}
}

func (n Node) kind() string {
	switch {
	case n.IsList():
		return "a list"
	case n.IsMap():
		return `"key: value" pairs`
	}
	return fmt.Sprintf("the text %.40q", n.yaml.Value)
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// Fields names the keys that a mapping may have. They match in any letter
// case, and on_restore matches on-restore and onRestore. A key with no value
// is not set.
type Fields map[string]Decoder

// Decode is the Decoder of a mapping with these keys.
func (f Fields) Decode(n Node) error {
	names := slices.Sorted(maps.Keys(f))
	return n.pairs(fold, func(key, value Node) error {
		written := key.yaml.Value
		i := slices.IndexFunc(names, func(name string) bool { return fold(name) == fold(written) })
		switch {
		case i < 0:
			return key.Errorf("unknown key %.60q: %s", written, suggest(written, names))
		case isNull(value.yaml):
			return nil
		}
		return value.Decode(f[names[i]])
	})
}

var separators = strings.NewReplacer("_", "", "-", "")

func fold(key string) string { return separators.Replace(strings.ToLower(strings.TrimSpace(key))) }

// suggest names the one of names that written is likely meant to be, or all of them.
func suggest(written string, names []string) string {
	best, least := "", 3
	for _, name := range names {
		a, b := fold(written), fold(name)
		distance := levenshtein.Distance(a[:min(len(a), 64)], b, nil)
		if len(a) >= 3 && (strings.HasPrefix(a, b) || strings.HasPrefix(b, a)) {
			distance = min(distance, 2)
		}
		if distance < least && distance < len(b)-1 {
			best, least = name, distance
		}
	}
	if best != "" {
		return fmt.Sprintf("did you mean %q?", best)
	}
	return "want one of " + strings.Join(names, ", ")
}
