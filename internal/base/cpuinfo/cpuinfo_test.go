package cpuinfo

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const (
	x86 = "processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC 7R13\n" +
		"flags\t\t: svm fpu\nvmx flags\t: ept tsc_scaling\nstepping\t: 0\nbogomips\t: 5300.00\npower management:\n\nprocessor\t: 1\nmodel\t\t: 2\n"
	arm = "processor\t: 0\nBogoMIPS\t: 243.75\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd0c\nCPU variant\t: 0x3\nCPU revision\t: 1\n"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]CPU{
		x86: {Vendor: "AuthenticAMD", Model: "25/1", Name: "AMD EPYC 7R13", Flags: []string{"fpu", "svm"}, BogoMIPS: 5300, Stepping: "0", ScalesTSC: true},
		arm: {Vendor: "0x41", Model: "0xd0c", Flags: []string{"asimd", "fp"}, BogoMIPS: 243.75, Stepping: "r3p1"},
	} {
		if diff := cmp.Diff(want, Parse(strings.NewReader(text))); diff != "" {
			t.Error(diff)
		}
	}
	if khz := Parse(strings.NewReader(x86)).TSCKHz(); khz != 2_650_000 {
		t.Errorf("TSCKHz = %d", khz)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(x86)
	f.Add(arm)
	f.Add("flags:" + strings.Repeat(" a", maxEntry))
	f.Fuzz(func(t *testing.T, text string) {
		cpu := Parse(strings.NewReader(text))
		if size := len(cpu.Name) + len(strings.Join(cpu.Flags, " ")); size > maxEntry || !slices.IsSorted(cpu.Flags) {
			t.Errorf("kept %d bytes: %+v", size, cpu)
		}
	})
}
