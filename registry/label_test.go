package registry_test

import (
	"slices"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/snapshottest"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

func TestOnlyABuildForTheSameHostsTakesAVariantsPlace(t *testing.T) {
	type cpu = snapshotfmt.CPU
	for name, c := range map[string]struct {
		change func(first, second *cpu)
		kept   bool
	}{
		"Skylake and Cascade Lake": {func(_, b *cpu) { b.Stepping = "4" }, true},
		"metal and nested":         {func(_, b *cpu) { b.Nested = true }, true},
		"two counters":             {func(_, b *cpu) { b.TSCKHz = 2_594_000 }, true},
		"an instruction set":       {func(_, b *cpu) { b.Flags = []string{"avx2"} }, true},
		"counters that scale":      {func(a, b *cpu) { a.ScalesTSC, b.ScalesTSC, b.TSCKHz = true, true, 2_594_000 }, false},
		"another calibration":      {func(_, b *cpu) { b.TSCKHz -= 12 }, false},
		"a security update":        {func(_, b *cpu) { b.Flags = append(b.Flags, "md_clear") }, false},
	} {
		t.Run(name, func(t *testing.T) {
			xeon := cpu{Vendor: "GenuineIntel", Model: "6/85", Stepping: "7", TSCKHz: 2_500_000, Flags: []string{"avx2", "avx512f"}}
			hosts := []cpu{xeon, xeon}
			c.change(&hosts[0], &hosts[1])
			store := storetest.Open(t, "file://"+t.TempDir()+"/test", registry.Options{})
			var first build
			for i, host := range slices.Backward(hosts) {
				b := newBuild(t, snapshottest.Options{Seed: uint64(i), Platform: snapshotfmt.Platform{
					Arch: "amd64", VMM: "firecracker", VMMVersion: "1.16.1", SnapshotVersion: "10.0.0", HostCPU: host,
				}})
				if b.mustPush(t, store, "v"); i == 1 {
					first = b
				}
			}
			wantEqual(t, "the first is kept", slices.Contains(variantDigests(t, store, "v"), first.Digest), c.kept)
		})
	}
}
