package platform

import (
	"errors"
	"testing"

	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

func TestHardware(t *testing.T) {
	type (
		cpu      = snapshotfmt.CPU
		template = snapshotfmt.Platform
	)
	older := func(c *cpu) { c.Stepping, c.Nested, c.TSCKHz, c.ScalesTSC = "", false, 0, false }
	unlike := func(c *cpu) { c.Stepping, c.Nested, c.TSCKHz = "4", true, 3_000_000 }
	for name, c := range map[string]struct {
		change  func(host *cpu, t *template)
		refusal string
		final   bool // the override does not lift it
	}{
		"a counter within 250 ppm":  {change: func(h *cpu, _ *template) { h.TSCKHz += 600 }},
		"a faster counter":          {change: func(h *cpu, _ *template) { h.TSCKHz += 700 }, refusal: "2500.7 MHz and cannot be scaled", final: true},
		"a faster counter, on QEMU": {change: func(h *cpu, t *template) { h.TSCKHz += 700; t.VMM, t.SnapshotVersion = "qemu", "7.2" }, refusal: "cannot be scaled"},
		"a slower counter":          {change: func(h *cpu, _ *template) { h.TSCKHz -= 700 }, refusal: "cannot be scaled"},
		"a counter that scales":     {change: func(h *cpu, _ *template) { h.TSCKHz, h.ScalesTSC = 3_000_000, true }},
		"another stepping":          {change: func(h *cpu, _ *template) { h.Stepping = "4" }, refusal: "6/85/7 (Xeon), and the host has 6/85/4"},
		"a nested host":             {change: func(h *cpu, _ *template) { h.Nested = true }, refusal: "the host is a virtual machine"},
		"a nested builder":          {change: func(_ *cpu, t *template) { t.HostCPU.Nested = true }, refusal: "the host is bare metal"},

		"a CPU template alone": {change: func(h *cpu, t *template) { h.Model, t.CPUTemplate = "6/106", "T2CL" }, refusal: "add 6/106/7 to the recipe's cpu_models"},
		"a model that is named": {
			change: func(h *cpu, t *template) { h.Model, t.CPUTemplate, t.CPUModels = "6/106", "T2CL", []string{"6/106"} }},
		"a stepping that is named": {
			change: func(h *cpu, t *template) { h.Stepping, t.CPUTemplate, t.CPUModels = "4", "T2S", []string{"6/85/4"} }},
		"another stepping than is named": {
			change: func(h *cpu, t *template) { h.Stepping, t.CPUTemplate, t.CPUModels = "11", "T2S", []string{"6/85/4"} }, refusal: "6/85/11"},

		"a stored template":          {change: func(h *cpu, t *template) { unlike(h); older(&t.HostCPU) }},
		"one behind a CPU template":  {change: func(h *cpu, t *template) { h.Model, t.CPUTemplate = "6/106", "T2"; older(&t.HostCPU) }},
		"a released host's profile ": {change: func(h *cpu, t *template) { older(h); unlike(&t.HostCPU) }},
	} {
		t.Run(name, func(t *testing.T) {
			xeon := cpu{Vendor: "GenuineIntel", Model: "6/85", Stepping: "7", Name: "Xeon", TSCKHz: 2_500_000}
			host := Profile{Arch: "amd64", CPU: xeon, VMMs: []vmm.Info{fc16, qemu7}}
			built := template{Arch: "amd64", VMM: "firecracker", SnapshotVersion: "10.0.0", HostCPU: xeon}
			c.change(&host.CPU, &built)
			err := host.Accepts(built, Overrides{})
			if mentions(t, err, c.refusal); errors.Is(err, ErrIncompatible) != (c.refusal != "") {
				t.Errorf("got %v", err)
			}
			if err := host.Accepts(built, Overrides{AllowOtherHost: true}); (err != nil) != c.final {
				t.Errorf("with the override: %v", err)
			}
		})
	}
}

func TestStaticTemplatesNeedTheirCPU(t *testing.T) {
	onIceLake := func(template string) error {
		return CheckTemplate(snapshotfmt.Platform{Arch: "amd64", HostCPU: snapshotfmt.CPU{Model: "6/106", Stepping: "6"}, CPUTemplate: template})
	}
	for _, template := range []string{"", "T2CL", "C3", "sha256:0123"} {
		if err := onIceLake(template); err != nil {
			t.Errorf("%s: %v", template, err)
		}
	}
	for template, needs := range map[string]string{"T2S": "Skylake or Cascade Lake", "T2A": "Milan", "V1N1": "arm64"} {
		mentions(t, onIceLake(template), needs, "6/106/6", "JSON")
	}
}

func TestATemplateThatHidesEnhancedIBRS(t *testing.T) {
	built := snapshotfmt.Platform{VMMVersion: "1.16.1", HostKernel: "6.18.2", HostCPU: iceLake("ibrs_enhanced"), CPUTemplate: "T2CL"}
	mentions(t, TemplateWarning(built), "1.16.2")
	if built.VMMVersion = "1.16.2"; TemplateWarning(built) != "" {
		t.Error(TemplateWarning(built))
	}
}
