package ext4

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"
)

const (
	xattrMagic       = 0xea020000
	xattrEntrySize   = 16
	xattrBlockHeader = 32
	xattrInodeOffset = 128 + inodeExtraSize

	// Both places lose their header, and four zero bytes that end the entries.
	xattrInodeRoom = inodeSize - xattrInodeOffset - 4 - 4
	xattrBlockRoom = blockSize - xattrBlockHeader - 4
)

type xattr struct {
	namespace   byte
	name, value string
}

func (x xattr) size() int { return xattrEntrySize + align4(len(x.name)) + align4(len(x.value)) }

func align4(n int) int { return (n + 3) &^ 3 }

// SupportsXattr reports whether Linux would store an extended attribute of this
// name on ext4. Those that macOS adds to archives, for one, it would not.
func SupportsXattr(name string) bool {
	namespace, _ := splitXattr(name)
	return namespace != 0
}

const (
	namespaceUser       = 1
	namespaceACL        = 2
	namespaceDefaultACL = 3
	namespaceTrusted    = 4
	namespaceSecurity   = 6
)

func splitXattr(name string) (namespace byte, rest string) {
	prefix, rest, _ := strings.Cut(name, ".")
	switch {
	case rest == "" || len(name) > MaxName || strings.Contains(name, "\x00"):
	case prefix == "user":
		return namespaceUser, rest
	case prefix == "trusted":
		return namespaceTrusted, rest
	case prefix == "security":
		return namespaceSecurity, rest
	case name == "system.posix_acl_access":
		return namespaceACL, ""
	case name == "system.posix_acl_default":
		return namespaceDefaultACL, ""
	}
	return 0, ""
}

// placeXattrs divides attributes between the inode and a block of their own.
func placeXattrs(attrs map[string]string) (inInode, inBlock []xattr, err error) {
	var all []xattr
	for name, value := range attrs {
		x := xattr{value: value}
		switch x.namespace, x.name = splitXattr(name); x.namespace {
		case 0:
			return nil, nil, fmt.Errorf("ext4 cannot store the extended attribute %q", name)
		case namespaceACL, namespaceDefaultACL:
			if x.value, err = diskACL(value); err != nil {
				return nil, nil, fmt.Errorf("%s: %w", name, err)
			}
		}
		all = append(all, x)
	}
	// The kernel's search of a block relies on this order.
	slices.SortFunc(all, func(a, b xattr) int {
		return cmp.Or(cmp.Compare(a.namespace, b.namespace), cmp.Compare(len(a.name), len(b.name)), cmp.Compare(a.name, b.name))
	})
	inodeRoom, blockRoom := xattrInodeRoom, xattrBlockRoom
	for _, x := range all {
		if x.size() <= inodeRoom {
			inInode, inodeRoom = append(inInode, x), inodeRoom-x.size()
		} else {
			inBlock, blockRoom = append(inBlock, x), blockRoom-x.size()
		}
	}
	if blockRoom < 0 {
		return nil, nil, fmt.Errorf("its extended attributes take %d bytes, and ext4 holds %d", xattrBlockRoom-blockRoom, xattrBlockRoom)
	}
	return inInode, inBlock, nil
}

const aclNamedUser, aclNamedGroup = 2, 8

// diskACL converts an ACL from the system calls' form to ext4's, in which only
// the entries for named users and groups have an id.
func diskACL(value string) (string, error) {
	acl := []byte(value)
	if len(acl)%8 != 4 || le.Uint32(acl) != 2 {
		return "", errors.New("not a POSIX ACL")
	}
	out := le.AppendUint32(nil, 1)
	for entry := range slices.Chunk(acl[4:], 8) {
		if tag := le.Uint16(entry); tag != aclNamedUser && tag != aclNamedGroup {
			entry = entry[:4]
		}
		out = append(out, entry...)
	}
	return string(out), nil
}

// setXattrs writes attributes into raw, the inode's bytes, and a block if need be.
func (w *Writer) setXattrs(in *inode, raw []byte, attrs map[string]string) error {
	inInode, inBlock, err := placeXattrs(attrs)
	if len(inInode) > 0 {
		le.PutUint32(raw[xattrInodeOffset:], xattrMagic)
		putXattrs(raw[xattrInodeOffset+4:], 0, inInode)
	}
	if len(inBlock) > 0 {
		block := make([]byte, blockSize)
		le.PutUint32(block[0:], xattrMagic)
		le.PutUint32(block[4:], 1) // inodes that use it
		le.PutUint32(block[8:], 1) // blocks
		le.PutUint32(block[12:], putXattrs(block, xattrBlockHeader, inBlock))
		in.xattrBlock = w.storeBlock(block)
		in.blocks++
	}
	return err
}

// putXattrs writes entries upwards from offset and values downwards from the
// end of b, and returns the hash of them all.
func putXattrs(b []byte, offset int, attrs []xattr) (sum uint32) {
	end := len(b)
	for _, x := range attrs {
		value := b[end-align4(len(x.value)) : end]
		end -= len(value)
		copy(value, x.value)

		var hash uint32
		for _, c := range []byte(x.name) {
			hash = bits.RotateLeft32(hash, 5) ^ uint32(c)
		}
		for word := range slices.Chunk(value, 4) {
			hash = bits.RotateLeft32(hash, 16) ^ le.Uint32(word)
		}
		sum = bits.RotateLeft32(sum, 16) ^ hash

		entry := b[offset:]
		entry[0], entry[1] = byte(len(x.name)), x.namespace
		le.PutUint16(entry[2:], uint16(end))
		le.PutUint32(entry[8:], uint32(len(x.value)))
		le.PutUint32(entry[12:], hash)
		copy(entry[xattrEntrySize:], x.name)
		offset += xattrEntrySize + align4(len(x.name))
	}
	return sum
}
