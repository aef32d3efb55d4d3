package agent

import (
	"encoding/binary"
	"math"
	"os"
	"runtime"

	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const pageSize = 4096

// touch reads physical pages through /proc/kcore, the one file that shows them all.
func (a *agent) touch(_ *call, t wire.Touch) (wire.Record, error) {
	core, err := os.Open(proc.Procfs + "/kcore")
	if err != nil {
		return nil, err
	}
	defer core.Close()
	ram, err := physicalSegments(core)
	if err != nil {
		return nil, err
	}
	var b [1]byte
	for i := range min(len(t.Offsets), len(t.Lengths)) {
		for at := t.Offsets[i]; at < t.Offsets[i]+t.Lengths[i]; at += pageSize {
			address := physicalAddress(at)
			for _, s := range ram {
				if address >= s.Physical && address-s.Physical < s.Size {
					_, _ = core.ReadAt(b[:], int64(s.Offset+address-s.Physical)) // it is only advice
				}
			}
		}
	}
	return nil, nil
}

// physicalAddress is where Firecracker puts an offset of the memory file.
func physicalAddress(offset int64) uint64 {
	switch {
	case runtime.GOARCH == "arm64":
		offset += 2 << 30
	case offset >= 3<<30:
		offset += 1 << 30
	}
	return uint64(offset)
}

// segment is what an ELF64 program header says of a part of the file.
type segment struct{ Offset, Physical, Size uint64 }

func physicalSegments(core *os.File) (ram []segment, _ error) {
	const headerSize, load = 56, 1
	head, order := make([]byte, 16<<10), binary.NativeEndian
	if _, err := core.ReadAt(head, 0); err != nil {
		return nil, err
	}
	headers := head[min(order.Uint64(head[32:]), uint64(len(head))):]
	for n := order.Uint16(head[56:]); n > 0 && len(headers) >= headerSize; n, headers = n-1, headers[headerSize:] {
		if s := (segment{order.Uint64(headers[8:]), order.Uint64(headers[24:]), order.Uint64(headers[32:])}); order.Uint32(headers) == load && s.Physical != math.MaxUint64 {
			ram = append(ram, s)
		}
	}
	return ram, nil
}
