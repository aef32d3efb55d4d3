// Package cpuinfo reads /proc/cpuinfo, of the host or of a guest.
package cpuinfo

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
)

// maxEntry bounds one processor's entry, which a guest may have written.
const maxEntry = 32 << 10

// CPU is the first processor that a machine lists.
type CPU struct {
	Vendor   string
	Model    string // family and model numbers, as "6/143"; the part number on arm64
	Stepping string // the revision of that model; on arm64 as "r1p2"
	Name     string
	Flags    []string // sorted
	BogoMIPS float64
	// ScalesTSC says that it can give a guest a time-stamp counter of another rate.
	ScalesTSC bool
}

// Host returns this machine's processor.
func Host() (CPU, error) {
	f, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return CPU{}, fmt.Errorf("identifying the CPU: %w", err)
	}
	defer f.Close()
	return Parse(f), nil
}

// Parse reads no further than the first entry: the whole file takes
// milliseconds on a large host.
func Parse(r io.Reader) CPU {
	fields := map[string]string{}
	for lines := bufio.NewScanner(io.LimitReader(r, maxEntry)); lines.Scan(); {
		key, value, ok := strings.Cut(lines.Text(), ":")
		if !ok && len(fields) > 0 {
			break
		}
		fields[strings.ToLower(strings.TrimSpace(key))] = strings.TrimSpace(value)
	}
	cpu := CPU{
		Vendor: fields["vendor_id"] + fields["cpu implementer"],
		Model:  fields["cpu part"],
		Name:   fields["model name"],
		Flags:  strings.Fields(fields["flags"] + " " + fields["features"]),
	}
	if family, ok := fields["cpu family"]; ok {
		cpu.Model, cpu.Stepping = family+"/"+fields["model"], fields["stepping"]
	} else if revision, ok := fields["cpu revision"]; ok {
		cpu.Stepping = "r" + strings.TrimPrefix(fields["cpu variant"], "0x") + "p" + revision
	}
	cpu.ScalesTSC = slices.Contains(cpu.Flags, "tsc_scale") || slices.Contains(strings.Fields(fields["vmx flags"]), "tsc_scaling")
	slices.Sort(cpu.Flags)
	cpu.BogoMIPS, _ = strconv.ParseFloat(fields["bogomips"], 64)
	return cpu
}

// TSCKHz returns the rate of an x86 processor's time-stamp counter, or 0.
// Linux derives BogoMIPS from that rate, whereas "cpu MHz" follows the load.
func (c CPU) TSCKHz() int { return int(c.BogoMIPS * 500) }
