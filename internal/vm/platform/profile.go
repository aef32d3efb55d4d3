// Package platform finds the VMMs that a host can run, and decides whether a
// host can restore a template.
package platform

import (
	"encoding/json"
	"fmt"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/cpuinfo"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

const profileVersion = 1

// Profile is all that decides which templates a host can restore.
type Profile struct {
	Version int             `json:"profileVersion"`
	Arch    string          `json:"arch"`
	Kernel  string          `json:"kernel"`
	CPU     snapshotfmt.CPU `json:"cpu"`
	// NoKVM says why the host cannot use KVM. It is empty if it can.
	NoKVM string `json:"noKVM,omitempty"`
	// VMMs are those that the host can run, in order of preference.
	VMMs []vmm.Info `json:"vmms"`
	// Unusable says, by a VMM's name, why it or one of its versions is not in VMMs.
	Unusable map[string]string `json:"unusable,omitempty"`
}

// HostProfile describes this machine.
func HostProfile(dirs home.Dirs) (Profile, error) {
	p, err := hardware()
	if err != nil {
		return p, err
	}
	p.findVMMs(dirs.Probes(), openKVM)
	return p, nil
}

// hardware returns this machine's profile without its VMMs.
func hardware() (Profile, error) {
	cpu, err := cpuinfo.Host()
	if err != nil {
		return Profile{}, err
	}
	var uname unix.Utsname
	if err := unix.Uname(&uname); err != nil {
		return Profile{}, fmt.Errorf("identifying the kernel: %w", err)
	}
	return Profile{Version: profileVersion, Arch: runtime.GOARCH, Kernel: unix.ByteSliceToString(uname.Release[:]), CPU: recordedHost(cpu)}, nil
}

func recordedHost(cpu cpuinfo.CPU) snapshotfmt.CPU {
	host := recorded(cpu)
	host.Stepping, host.Nested = cpu.Stepping, slices.Contains(cpu.Flags, "hypervisor")
	if runtime.GOARCH == "amd64" {
		host.TSCKHz, host.ScalesTSC = cpu.TSCKHz(), cpu.ScalesTSC
	}
	return host
}

func recorded(cpu cpuinfo.CPU) snapshotfmt.CPU {
	return snapshotfmt.CPU{Vendor: cpu.Vendor, Model: cpu.Model, Name: cpu.Name, Flags: cpu.Flags}
}

// ReadProfile reads what `sbxpull doctor --profile` wrote.
func ReadProfile(file string) (Profile, error) {
	text, err := textfile.Read(file)
	if err != nil {
		return Profile{}, fmt.Errorf("reading the host profile: %w", err)
	}
	const fix = "make one with `sbxpull doctor --profile > FILE` on the host"
	var p Profile
	switch err := json.Unmarshal(text, &p); {
	case err != nil:
		return p, fmt.Errorf("%s is not a host profile (%w): %s", file, err, fix)
	case p.Version > profileVersion:
		return p, fmt.Errorf("%s is a version %d host profile, and this release reads version %d: upgrade sbxkit", file, p.Version, profileVersion)
	case p.Version < 1 || p.Arch == "":
		return p, fmt.Errorf("%s is not a host profile: %s", file, fix)
	}
	return p, nil
}

// Installed returns the usable versions of one VMM.
func (p Profile) Installed(name string) (infos []vmm.Info) {
	for _, info := range p.VMMs {
		if info.Name == name {
			infos = append(infos, info)
		}
	}
	return infos
}
