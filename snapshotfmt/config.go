package snapshotfmt

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/opencontainers/go-digest"
)

// Version is the format version that this package writes, unless a template has a
// project drive.
const Version = 1

// versionWithProject adds FileProject, and nothing else. Hosts that would restore
// such a template without the drive refuse it for its version.
const versionWithProject = 2

// Config describes a template: all that a host needs to decide whether it can
// restore it, and to run commands in it afterwards.
type Config struct {
	FormatVersion int       `json:"formatVersion"`
	Name          string    `json:"name"`
	Created       time.Time `json:"created"`
	Platform      Platform  `json:"platform"`
	Machine       Machine   `json:"machine"`
	Agent         Agent     `json:"agent"`
	Process       Process   `json:"process"`
	// Start was left running in the snapshot.
	Start *Command `json:"start,omitempty"`
	// ReadyURL answered a GET when the guest was ready. A clone that waits in a pool
	// gets it again, so that a user's first request is not the server's first.
	ReadyURL string `json:"readyURL,omitempty"`
	// OnRestore runs in each clone before it is called ready.
	OnRestore *Command `json:"onRestore,omitempty"`
	// Check proves that a restored clone works.
	Check *Command `json:"check,omitempty"`
	// SuggestedAllow is the egress that the author expects. It grants nothing.
	SuggestedAllow []string   `json:"suggestedAllow,omitempty"`
	Provenance     Provenance `json:"provenance"`
	// Sandbox is set in the snapshot of a running sandbox.
	Sandbox *Sandbox `json:"sandbox,omitempty"`
	// Files identifies the files by name, and so ties the memory to its
	// disks. Pack fills it in.
	Files map[string]File `json:"files,omitempty"`
}

// Sandbox says which sandbox a snapshot was taken of. It grants nothing.
type Sandbox struct {
	ID     string            `json:"id"`
	Name   string            `json:"name,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	// Paused says that the sandbox ended with this snapshot, to be resumed from it.
	Paused bool `json:"paused,omitempty"`
	// Pauses are random ids of the sandbox's latest pauses, oldest first. They
	// show whether one pause descends from another.
	Pauses []string `json:"pauses,omitempty"`
	// Project says that the guest has a project mounted.
	Project         bool `json:"project,omitempty"`
	ProjectWritable bool `json:"projectWritable,omitempty"`
	// HoldsSecrets says that a secret's value was found, and stored all the same.
	HoldsSecrets bool `json:"holdsSecrets,omitempty"`
}

// File identifies the contents of one of a template's files.
type File struct {
	Size int64 `json:"size"`
	// Digest is taken over the hashes of the file's non-zero pages, so it is not
	// what sha256sum prints.
	Digest digest.Digest `json:"digest"`
	// Data is the number of bytes in those pages: the disk space that it needs.
	Data int64 `json:"data"`
}

// ParseConfig reads a config as a template stores it.
func ParseConfig(raw []byte) (*Config, error) {
	if err := checkLimit("the config's size", len(raw), maxConfigSize); err != nil {
		return nil, err
	}
	var c Config
	err := json.Unmarshal(raw, &c)
	_, project := c.Files[FileProject]
	switch {
	case c.FormatVersion > Version && (!c.hasProject() || !project): // before err, since a field's type may have changed
		return nil, fmt.Errorf("%w %d: this release reads %d, and %d with a project drive, so upgrade sbxkit", ErrVersion, c.FormatVersion, Version, versionWithProject)
	case err != nil:
		return nil, corruptf("config: %v", err)
	case c.FormatVersion < 1:
		return nil, corruptf("the config has no format version")
	}
	if err := c.checkFiles(); err != nil {
		return nil, err
	}
	return &c, nil
}

func (c *Config) checkFiles() error {
	var data int64
	for _, name := range c.FileNames() {
		f := c.Files[name]
		if f.Size < 0 || f.Data < 0 || !isSHA256(f.Digest) {
			return corruptf("the config does not describe the file %s", name)
		}
		if err := checkFileSize(name, max(f.Size, f.Data)); err != nil {
			return err
		}
		data += f.Data
	}
	return checkLimit("the unpacked size", data, maxDataPages*PageSize)
}

func checkFileSize(name string, size int64) error {
	if name == FileMemory {
		return checkLimit("the size of guest memory", size, maxMemorySize)
	}
	return checkLimit("the size of "+name, size, maxFileSize)
}

// Platform is what a snapshot is tied to. It tells variants apart.
type Platform struct {
	Arch            string `json:"arch"` // as GOARCH spells it
	VMM             string `json:"vmm"`  // "firecracker" or "qemu"
	VMMVersion      string `json:"vmmVersion"`
	SnapshotVersion string `json:"snapshotVersion"`
	Emulated        bool   `json:"emulated,omitempty"`
	HostKernel      string `json:"hostKernel,omitempty"`
	// HostCPU is the builder's processor. It is empty under emulation.
	HostCPU CPU `json:"hostCPU,omitzero"`
	// GuestCPU is the processor that the guest saw.
	GuestCPU CPU `json:"guestCPU,omitzero"`
	// CPUTemplate is a Firecracker CPU template's name, or a custom one's digest.
	CPUTemplate string `json:"cpuTemplate,omitempty"`
	// CPUModels are the other processors that CPUTemplate makes look the same: each
	// a CPU's Model, with or without a slash and its Stepping.
	CPUModels []string `json:"cpuModels,omitempty"`
}

// CPU identifies a processor as /proc/cpuinfo does.
type CPU struct {
	Vendor string   `json:"vendor,omitempty"`
	Model  string   `json:"model,omitempty"` // family and model numbers, as "6/143"
	Name   string   `json:"name,omitempty"`
	Flags  []string `json:"flags,omitempty"`

	// The rest describe a host. Older templates have no Stepping, and then none is known.
	Stepping string `json:"stepping,omitempty"`
	// Nested says that the host is itself a virtual machine.
	Nested bool `json:"nested,omitempty"`
	// TSCKHz is the rate of an x86 time-stamp counter, and ScalesTSC whether a
	// guest can be given another.
	TSCKHz    int  `json:"tscKHz,omitempty"`
	ScalesTSC bool `json:"scalesTSC,omitempty"`
}

// Machine is the virtual hardware frozen into the snapshot.
type Machine struct {
	CPUs   int   `json:"cpus"`
	Memory int64 `json:"memory"` // bytes, as are Disk and Shm
	Disk   int64 `json:"disk"`
	Shm    int64 `json:"shm"`
	// Drives are in the order in which the guest sees them.
	Drives []Drive `json:"drives"`
}

// Drive roles.
const (
	RoleRootfs  = "rootfs"
	RoleScratch = "scratch"
	RoleProject = "project"
	RoleState   = "state"
)

// Drive is a block device. None of its fields can change after a snapshot.
type Drive struct {
	Role     string `json:"role"`
	Device   string `json:"device"` // in the guest, as "/dev/vda"
	ReadOnly bool   `json:"readOnly,omitempty"`
	// Durable drives pass the guest's flushes on to the host's disk.
	Durable bool `json:"durable,omitempty"`
}

// Agent describes the PID 1 frozen into the snapshot.
type Agent struct {
	Protocol     int      `json:"protocol"`
	Capabilities []string `json:"capabilities"`
}

// Process holds the image's settings, with the recipe's applied over them.
type Process struct {
	User string `json:"user,omitempty"`
	// UID and GID are User as the guest resolved it. They own a sandbox's
	// project, state volume and secrets.
	UID          uint32            `json:"uid,omitempty"`
	GID          uint32            `json:"gid,omitempty"`
	Workdir      string            `json:"workdir,omitempty"`
	Env          []string          `json:"env,omitempty"` // KEY=VALUE
	Entrypoint   []string          `json:"entrypoint,omitempty"`
	Cmd          []string          `json:"cmd,omitempty"`
	ExposedPorts []string          `json:"exposedPorts,omitempty"` // as "9222/tcp"
	Labels       map[string]string `json:"labels,omitempty"`
	// Volumes are the image's volumes: clean absolute paths, sorted.
	Volumes []string `json:"volumes,omitempty"`
	// StopSignal is as the image spells it: "SIGQUIT", "quit", "3" or "SIGRTMIN+3".
	StopSignal  string       `json:"stopSignal,omitempty"`
	HealthCheck *HealthCheck `json:"healthCheck,omitempty"`
}

// HealthCheck is an image's HEALTHCHECK. Zero stands for Docker's default.
type HealthCheck struct {
	Argv          []string      `json:"argv"`
	Interval      time.Duration `json:"intervalNanos,omitempty"`
	Timeout       time.Duration `json:"timeoutNanos,omitempty"`
	StartPeriod   time.Duration `json:"startPeriodNanos,omitempty"`
	StartInterval time.Duration `json:"startIntervalNanos,omitempty"`
	Retries       int           `json:"retries,omitempty"`
}

// Command is a program to run in the guest.
type Command struct {
	Argv    []string      `json:"argv"`
	User    string        `json:"user,omitempty"`
	Timeout time.Duration `json:"timeoutNanos,omitempty"`
}

// Provenance records what a template was made from.
type Provenance struct {
	Source       string `json:"source,omitempty"`       // the image's name as given
	SourceDigest string `json:"sourceDigest,omitempty"` // its manifest's digest
	Recipe       string `json:"recipe,omitempty"`       // the recipe's text
	Kernel       string `json:"kernel,omitempty"`       // the guest kernel's release
	KernelDigest string `json:"kernelDigest,omitempty"`
	Tool         string `json:"tool,omitempty"` // sbxkit's version
	// Base is the digest of the template that was restored to make this one.
	Base string `json:"base,omitempty"`
	// Inputs is a digest of everything that went into the build.
	Inputs string `json:"inputs,omitempty"`
}
