package platform

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// The only CPUs on which Firecracker boots a static template, by their full model.
var (
	skylake, cascadeLake, iceLakeSP, milan = "6/85/4", "6/85/7", "6/106/6", "25/1/1"

	staticTemplates = map[string][]string{
		"C3": {skylake, cascadeLake, iceLakeSP}, "T2": {skylake, cascadeLake, iceLakeSP},
		"T2S": {skylake, cascadeLake}, "T2CL": {cascadeLake, iceLakeSP}, "T2A": {milan},
	}
	cpuNames = map[string]string{skylake: "Skylake", cascadeLake: "Cascade Lake", iceLakeSP: "Ice Lake", milan: "Milan"}
)

// CheckTemplate refuses a static CPU template that cannot boot on the builder that t describes.
func CheckTemplate(t snapshotfmt.Platform) error {
	name := t.CPUTemplate
	var needs []string
	for _, model := range staticTemplates[name] {
		if model == fullModel(t.HostCPU) {
			return nil
		}
		needs = append(needs, cpuNames[model])
	}
	if name == "V1N1" && t.Arch != "arm64" {
		needs = []string{"arm64"}
	}
	if needs == nil {
		return nil
	}
	return fmt.Errorf("cpu_template %s boots only on %s, and this machine's CPU is %s (%s): remove it, or name a custom template's JSON file, "+
		"which Firecracker's cpu-template-helper can make", name, strings.Join(needs, " or "), fullModel(t.HostCPU), t.HostCPU.Name)
}

// TemplateWarning names a known fault of a build's CPU template, or is empty.
func TemplateWarning(t snapshotfmt.Platform) string {
	vmm, _ := release.Parse(t.VMMVersion)
	kernel, _ := release.Parse(t.HostKernel)
	if t.CPUTemplate == "" || !slices.Contains(t.HostCPU.Flags, "ibrs_enhanced") || !vmm.Before(1, 16, 2) || kernel.Before(6, 13, 0) {
		return ""
	}
	return fmt.Sprintf("under Linux %s, Firecracker %s can let a CPU template hide enhanced IBRS, and the guest then takes a slower defence against Spectre: build with 1.16.2 or later",
		kernel.Series(), vmm)
}
