package proc

import (
	"bytes"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

func TestReplayIsTheEndOfTheOutputInItsOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		o := output{keep: rapid.IntRange(1, 40).Draw(t, "keep")}
		var written, replayed [][2]byte // kind and byte
		for _, data := range rapid.SliceOf(rapid.SliceOfN(rapid.Byte(), 1, 60)).Draw(t, "writes") {
			kind := rapid.SampledFrom([]wire.Kind{wire.KindData, wire.KindStderr}).Draw(t, "kind")
			o.write(kind, data)
			for _, b := range data {
				written = append(written, [2]byte{byte(kind), b})
			}
		}
		m := wire.NewMessages(new(bytes.Buffer))
		o.listen(m, nil, true)()
		for kind, data, err := m.Receive(); err == nil; kind, data, err = m.Receive() {
			for _, b := range data {
				replayed = append(replayed, [2]byte{byte(kind), b})
			}
		}
		if want := written[max(0, len(written)-o.keep):]; !slices.Equal(replayed, want) {
			t.Errorf("got %v, want %v", replayed, want)
		}
	})
}

func TestEndedProcessesAreBoundedButTheStartCommandStays(t *testing.T) {
	for size, want := range map[int]int{0: maxEnded, wire.KeptOutput: maxEndedOutput / wire.KeptOutput} {
		var table Table
		kept := make([]byte, size)
		for pid := 1; pid <= 300; pid++ {
			p := &process{Process: wire.Process{PID: pid, Exec: wire.Exec{Detach: true, Service: pid == 1}}, ended: make(chan struct{})}
			p.output.kept = kept
			table.add(p)
			table.finish(p, wire.Exit{})
		}
		if all := table.processes(); len(all) != 1+want || all[0].PID != 1 || all[1].PID != 301-want {
			t.Errorf("with %d bytes each: %d rows, from pids %d and %d", size, len(all), all[0].PID, all[1].PID)
		}
	}
}
