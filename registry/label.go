package registry

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// cpuLabel names all that a host compares of the builder's processor, as in
// "6/85/7 isa-3fa2c410 nested 2500MHz".
func cpuLabel(cpu snapshotfmt.CPU) string {
	if cpu.Stepping == "" {
		return cpu.Model // an older template keeps its label
	}
	label := fmt.Sprintf("%s/%s isa-%08x", cpu.Model, cpu.Stepping, crc32.ChecksumIEEE([]byte(strings.Join(instructionSets(cpu.Flags), " "))))
	if cpu.Nested {
		label += " nested"
	}
	// Hosts that can scale the counter take each other's templates at any rate.
	if cpu.TSCKHz > 0 && !cpu.ScalesTSC {
		label += fmt.Sprintf(" %dMHz", (cpu.TSCKHz+500)/1000)
	}
	return label
}

// instructionSets picks the flags in which clouds offer one model differently. The
// rest come and go with security updates, which must not start a new variant.
func instructionSets(flags []string) []string {
	families := strings.Fields("aes amx avx bmi fma gfni hle mpx mte paca pku rdpid rdrand rdseed rtm sha sme sse sve vaes vpclmul waitpkg xsave")
	return slices.DeleteFunc(slices.Sorted(slices.Values(flags)), func(flag string) bool {
		return !slices.ContainsFunc(families, func(family string) bool { return strings.HasPrefix(flag, family) })
	})
}

func modelsLabel(models []string) string {
	if len(models) == 0 {
		return ""
	}
	return "for " + strings.Join(slices.Sorted(slices.Values(models)), ",")
}
