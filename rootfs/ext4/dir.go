package ext4

import (
	"cmp"
	"fmt"
	"slices"
)

const (
	direntHeader = 8
	// An index starts after "." and ".." and its own description in the root,
	// and after one empty entry elsewhere, so that a linear reader skips it.
	rootIndexOffset = 32
	nodeIndexOffset = 8
	rootIndexLimit  = (blockSize - rootIndexOffset) / 8
	nodeIndexLimit  = (blockSize - nodeIndexOffset) / 8
)

type dirent struct {
	name  string
	inode uint32
	kind  byte
	hash  uint32
}

func (d dirent) size() int { return direntHeader + align4(len(d.name)) }

// indexEntry points at the block that holds the names from hash on.
type indexEntry struct {
	hash, block uint32
}

// encodeDir returns a directory's blocks. entries start with "." and "..".
// Whatever outgrows one block gets a hash index.
func encodeDir(entries []dirent) (data []byte, indexed bool, err error) {
	data = make([]byte, blockSize)
	if fitting(entries) == len(entries) {
		putDirents(data, entries)
		return data, false, nil
	}
	putDirents(data, entries[:2])
	data, index := appendLeaves(data, entries[2:])

	var levels byte
	if len(index) > rootIndexLimit {
		data, index = appendIndexNodes(data, index)
		levels = 1
	}
	if len(index) > rootIndexLimit {
		return nil, false, fmt.Errorf("%d entries are more than an ext4 directory holds", len(entries)-2)
	}
	data[28], data[29], data[30] = hashHalfMD4, 8, levels
	putIndex(data[rootIndexOffset:blockSize], index)
	return data, true, nil
}

func appendLeaves(data []byte, entries []dirent) ([]byte, []indexEntry) {
	for i := range entries {
		entries[i].hash = hashName(entries[i].name)
	}
	slices.SortFunc(entries, func(a, b dirent) int {
		return cmp.Or(cmp.Compare(a.hash, b.hash), cmp.Compare(a.name, b.name))
	})
	var index []indexEntry
	for i := 0; i < len(entries); {
		first := indexEntry{entries[i].hash, uint32(len(data) / blockSize)}
		if i > 0 && entries[i-1].hash == first.hash {
			first.hash |= 1 // names with this hash began in the block before
		}
		index = append(index, first)
		n := fitting(entries[i:])
		data = append(data, zeros[:blockSize]...)
		putDirents(data[len(data)-blockSize:], entries[i:i+n])
		i += n
	}
	return data, index
}

func appendIndexNodes(data []byte, leaves []indexEntry) ([]byte, []indexEntry) {
	var index []indexEntry
	for part := range slices.Chunk(leaves, nodeIndexLimit) {
		index = append(index, indexEntry{part[0].hash, uint32(len(data) / blockSize)})
		data = append(data, zeros[:blockSize]...)
		node := data[len(data)-blockSize:]
		putDirents(node, []dirent{{}})
		putIndex(node[nodeIndexOffset:], part)
	}
	return data, index
}

// fitting says how many of entries fit in one block.
func fitting(entries []dirent) int {
	room := blockSize
	for i, e := range entries {
		if room -= e.size(); room < 0 {
			return i
		}
	}
	return len(entries)
}

// putDirents fills a block: the last entry stretches to its end.
func putDirents(b []byte, entries []dirent) {
	for i, e := range entries {
		size := e.size()
		if i == len(entries)-1 {
			size = len(b)
		}
		le.PutUint32(b, e.inode)
		le.PutUint16(b[4:], uint16(size))
		b[6], b[7] = byte(len(e.name)), e.kind
		copy(b[direntHeader:], e.name)
		b = b[size:]
	}
}

func putIndex(b []byte, index []indexEntry) {
	for i, e := range index {
		le.PutUint32(b[8*i:], e.hash)
		le.PutUint32(b[8*i+4:], e.block)
	}
	// The first entry's hash is implied; the limit and the count take its place.
	le.PutUint16(b[0:], uint16(len(b)/8))
	le.PutUint16(b[2:], uint16(len(index)))
}
