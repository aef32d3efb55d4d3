package qemu

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// A migration stream is a magic number and a version, a configuration section
// with its subsections, the devices' sections, and a description in JSON.
const (
	streamPrefix      = "QEVM\x00\x00\x00\x03"
	markSubsection    = 0x05
	markConfiguration = 0x07
	emptyDescription  = "\x06\x00\x00\x00\x02{}"

	maxHeader = 4 << 10
)

// saveDevices writes a state that an ordinary incoming migration loads. Xen's
// command, which needs no Xen, writes the devices' sections and nothing else.
func (v *vm) saveDevices(ctx context.Context, path string) error {
	if v.header == nil {
		return errors.New("the state that it was restored from has an unknown header")
	}
	written := filepath.Join(v.spec.Dir, stateFile)
	defer os.Remove(written)
	// If live, it would give up the drives.
	if err := v.monitor.run(ctx, nil, command{"xen-save-devices-state", object{"filename": stateFile, "live": false}}); err != nil {
		// QEMU does not say why it could not write. Trying the same does.
		if full := os.WriteFile(written, make([]byte, 64<<10), 0o600); errors.Is(full, unix.ENOSPC) || errors.Is(full, unix.EDQUOT) {
			return fmt.Errorf("%w: %w", err, full)
		}
		return err
	}
	stream, err := os.ReadFile(written)
	if err != nil {
		return err
	}
	sections, ok := cutHeader(stream)
	if !ok {
		return errors.New("QEMU wrote an unknown header")
	}
	return os.WriteFile(path, slices.Concat(v.header, sections, []byte(emptyDescription)), 0o600)
}

// readHeader returns what comes before the sections of a state file, or nil.
func readHeader(path string) []byte {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	start, _ := io.ReadAll(io.LimitReader(f, maxHeader)) // too little does not parse
	sections, ok := cutHeader(start)
	if !ok {
		return nil
	}
	return start[:len(start)-len(sections)]
}

// cutHeader returns what follows a stream's configuration section, if it has one.
func cutHeader(stream []byte) (sections []byte, ok bool) {
	rest, ok := bytes.CutPrefix(stream, []byte(streamPrefix))
	take := func(n uint32) []byte {
		if uint64(n) >= uint64(len(rest)) {
			ok, rest = false, nil
			return make([]byte, 4)
		}
		taken := rest[:n]
		rest = rest[n:]
		return taken
	}
	number := func() uint32 { return binary.BigEndian.Uint32(take(4)) }
	name := func() string { return string(take(uint32(take(1)[0]))) }
	skip := func(mark byte) (found bool) {
		rest, found = bytes.CutPrefix(rest, []byte{mark})
		return found
	}

	if skip(markConfiguration) {
		take(number()) // the machine's type
	}
	for ok && skip(markSubsection) {
		subsection, _ := name(), number() // its version
		switch subsection {
		case "configuration/capabilities":
			for n := number(); ok && n > 0; n-- {
				name()
			}
		case "configuration/target-page-bits":
			number()
		case "configuration/uuid":
			take(16)
		default:
			ok = false
		}
	}
	return rest, ok
}
