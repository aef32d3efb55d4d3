package kernel

import (
	"encoding/binary"
	"slices"
	"strings"
)

// index is a file in which kmod looks names up: a radix tree, in big-endian words.
type index []pair

type pair struct{ key, value string }

const (
	indexMagic, indexVersion = 0xb007f457, 0x00020001
	// The top bits of a node's offset say which parts it has.
	hasPrefixPart, hasValues, hasChildren = 1 << 31, 1 << 30, 1 << 29
)

func (x index) encode() []byte {
	slices.SortStableFunc(x, func(a, b pair) int { return strings.Compare(a.key, b.key) })
	out := make([]byte, 12)
	root := x.appendNode(&out, 0)
	_, _ = binary.Encode(out, binary.BigEndian, []uint32{indexMagic, indexVersion, root}) // it fits
	return out
}

// appendNode writes the node for sorted keys whose first depth bytes are the same,
// after its children, and returns its offset.
func (x index) appendNode(out *[]byte, depth int) (offset uint32) {
	var node []byte
	if len(x) > 0 {
		first, last, start := x[0].key, x[len(x)-1].key, depth
		for depth < min(len(first), len(last)) && first[depth] == last[depth] {
			depth++
		}
		if depth > start {
			node, offset = append([]byte(first[start:depth]), 0), hasPrefixPart
		}
	}
	count := func(x index, match func(key string) bool) (n int) {
		for n < len(x) && match(x[n].key) {
			n++
		}
		return n
	}
	ending := count(x, func(key string) bool { return len(key) == depth })
	if rest := x[ending:]; len(rest) > 0 {
		first, last := rest[0].key[depth], rest[len(rest)-1].key[depth]
		node, offset = append(node, first, last), offset|hasChildren
		for c := int(first); c <= int(last); c++ {
			var child uint32
			if n := count(rest, func(key string) bool { return int(key[depth]) == c }); n > 0 {
				child, rest = rest[:n].appendNode(out, depth+1), rest[n:]
			}
			node = binary.BigEndian.AppendUint32(node, child)
		}
	}
	if ending > 0 {
		node, offset = binary.BigEndian.AppendUint32(node, uint32(ending)), offset|hasValues
		for priority, p := range x[:ending] {
			node = append(append(binary.BigEndian.AppendUint32(node, uint32(priority)), p.value...), 0)
		}
	}
	offset |= uint32(len(*out))
	*out = append(*out, node...)
	return offset
}
