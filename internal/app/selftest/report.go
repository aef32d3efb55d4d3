package selftest

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/doctor"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
)

// Report is made to be pasted into a bug report.
type Report struct {
	Version string           `json:"version"`
	Profile platform.Profile `json:"profile"`
	Checks  []doctor.Check   `json:"checks"`
	// VMM and GuestKernel are those that were tried.
	VMM         vmm.Info `json:"vmm,omitzero"`
	GuestKernel string   `json:"guestKernel,omitempty"`
	// Phases end with the one that failed, if any did.
	Phases []Phase `json:"phases"`
}

// Phase is one timed step.
type Phase struct {
	Name     string        `json:"name"`
	Duration time.Duration `json:"durationNanos"`
	Parts    []Phase       `json:"parts,omitempty"`
	Error    string        `json:"error,omitempty"`
}

// Err names the phase that failed, if one did.
func (r *Report) Err() error {
	if n := len(r.Phases) - 1; n >= 0 && r.Phases[n].Error != "" {
		return fmt.Errorf("the self-test failed at: %s", r.Phases[n].Name)
	}
	return nil
}

// WriteText writes the report with a tab between its columns.
func (r *Report) WriteText(w io.Writer) {
	cpu := r.Profile.CPU
	fmt.Fprintf(w, "sbxkit\t%s\nhost\t%s, Linux %s, nested: %v\n", r.Version, r.Profile.Arch, r.Profile.Kernel, cpu.Nested)
	fmt.Fprintf(w, "cpu\t%s (%s %s/%s)\n", cpu.Name, cpu.Vendor, cpu.Model, cpu.Stepping)
	if cpu.TSCKHz > 0 {
		fmt.Fprintf(w, "counter\t%d kHz, scalable: %v\n", cpu.TSCKHz, cpu.ScalesTSC)
	}
	fmt.Fprintf(w, "flags\t%s\n", strings.Join(cpu.Flags, " "))
	if r.VMM.Name != "" {
		fmt.Fprintf(w, "vmm\t%s %s, emulated: %v, jailed: %v\n", r.VMM.Name, r.VMM.Version, r.VMM.Emulated, r.VMM.Jailer != "")
	}
	if r.GuestKernel != "" {
		fmt.Fprintf(w, "guest\tLinux %s\n", r.GuestKernel)
	}
	fmt.Fprintln(w)
	doctor.Report{Checks: r.Checks, Summary: "Self-test:"}.WriteText(w)
	for _, phase := range r.Phases {
		if phase.Error != "" {
			fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", doctor.Failure, phase.Name, rounded(phase.Duration), strings.ReplaceAll(phase.Error, "\n", "\n\t\t\t"))
			continue
		}
		var parts []string
		for _, part := range phase.Parts {
			parts = append(parts, part.Name+" "+rounded(part.Duration))
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\n", doctor.OK, phase.Name, rounded(phase.Duration), strings.Join(parts, ", "))
	}
}

func rounded(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }
