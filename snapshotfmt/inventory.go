package snapshotfmt

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"unicode/utf8"

	"github.com/klauspost/compress/zstd"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Inventory lists what a root filesystem holds. Hosts never download it.
type Inventory struct {
	Files    []InventoryFile `json:"files"`
	Packages []Package       `json:"packages"`
}

// InventoryFile is one entry of the root filesystem.
type InventoryFile struct {
	Path   string      `json:"path"`
	Mode   fs.FileMode `json:"mode"`
	UID    uint32      `json:"uid,omitempty"`
	GID    uint32      `json:"gid,omitempty"`
	Size   int64       `json:"size,omitempty"`
	Digest string      `json:"digest,omitempty"` // of a regular file's contents
	Link   string      `json:"link,omitempty"`   // a symlink's target
}

// Package is an installed Debian package.
type Package struct {
	Name    string `json:"name"`
	Arch    string `json:"arch,omitempty"`
	Version string `json:"version"`
}

// inventoryLine is the stored form: a line for each entry, so that a reader can
// stop at a limit without having decoded the rest.
type inventoryLine struct {
	File    *InventoryFile `json:"file,omitempty"`
	Package *Package       `json:"package,omitempty"`
}

const maxInventoryLine = 1 << 20

// inventoryMeter holds a reader and a writer to the same limits.
type inventoryMeter struct{ lines, size int }

func (m *inventoryMeter) add(line []byte) error {
	m.lines, m.size = m.lines+1, m.size+len(line)+1
	return cmp.Or(
		checkLimit("the length of an inventory entry", len(line)+1, maxInventoryLine),
		checkLimit("the number of inventory entries", m.lines, maxInventoryEntries),
		checkLimit("the inventory's size", m.size, maxInventorySize))
}

func (inv *Inventory) store(ctx context.Context, sink Sink) (desc ocispec.Descriptor, err error) {
	var stored bytes.Buffer
	enc, err := zstd.NewWriter(&stored, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<20), zstd.WithZeroFrames(true))
	if err != nil {
		return desc, err
	}
	var meter inventoryMeter
	for i := range len(inv.Files) + len(inv.Packages) {
		var entry inventoryLine
		if i < len(inv.Files) {
			entry.File = &inv.Files[i]
		} else {
			entry.Package = &inv.Packages[i-len(inv.Files)]
		}
		line, err := json.Marshal(entry)
		if err == nil {
			err = meter.add(line)
		}
		if err == nil {
			_, err = enc.Write(append(line, '\n'))
		}
		if err != nil {
			return desc, err
		}
	}
	if err := enc.Close(); err != nil {
		return desc, err
	}
	return putBlob(ctx, sink, MediaTypeInventory, stored.Bytes())
}

// Inventory returns nil if the template was packed without one.
func (t *Template) Inventory(ctx context.Context) (*Inventory, error) {
	desc := t.Manifest.inventory
	if desc.Size == 0 {
		return nil, nil
	}
	stored, err := readBlob(ctx, t.source, "inventory", desc)
	if err != nil {
		return nil, err
	}
	inv, err := decodeInventory(stored)
	if err != nil {
		return nil, fmt.Errorf("reading inventory %s: %w", desc.Digest, err)
	}
	return inv, nil
}

func decodeInventory(stored []byte) (*Inventory, error) {
	dec, err := zstd.NewReader(bytes.NewReader(stored), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8<<20))
	if err != nil {
		return nil, err
	}
	defer dec.Close()
	var inv Inventory
	var meter inventoryMeter
	lines := bufio.NewScanner(dec)
	lines.Buffer(nil, maxInventoryLine)
	for lines.Scan() {
		if err := meter.add(lines.Bytes()); err != nil {
			return nil, err
		}
		if !utf8.Valid(lines.Bytes()) { // each bad byte would decode to three
			return nil, corruptf("line %d is not UTF-8", meter.lines)
		}
		var entry inventoryLine
		if err := json.Unmarshal(lines.Bytes(), &entry); err != nil {
			return nil, corruptf("line %d: %v", meter.lines, err)
		}
		if entry.File != nil {
			inv.Files = append(inv.Files, *entry.File)
		} else if entry.Package != nil {
			inv.Packages = append(inv.Packages, *entry.Package)
		}
	}
	if err := lines.Err(); err != nil {
		return nil, corruptf("%v", err)
	}
	return &inv, nil
}
