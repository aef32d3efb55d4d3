// Package vmm is the interface to a virtual machine monitor. Its
// subpackages drive Firecracker and QEMU.
package vmm

import (
	"context"
	"io"
	"os"
)

// AgentPort is the vsock port on which the guest's agent listens, and
// AgentSerial the name of the virtio-serial port that stands in for it on QEMU.
const (
	AgentPort   = 1024
	AgentSerial = "sbx.agent"
)

// Info identifies an installed VMM. A driver can be made again from it in
// another process, with no probing.
type Info struct {
	Name            string `json:"name"` // "firecracker" or "qemu"
	Path            string `json:"path"`
	Version         string `json:"version"`
	SnapshotVersion string `json:"snapshotVersion"`
	Emulated        bool   `json:"emulated,omitempty"`
	// Jailer is the path of Firecracker's jailer, or empty to run without it.
	Jailer string `json:"jailer,omitempty"`
	Jail   Jail   `json:"jail,omitzero"`
}

// Jail holds a host's settings for the cgroups of jailed VMMs. Zero is the default for each.
type Jail struct {
	// CgroupParent is the cgroup, as a path from the root one, that gets a child
	// named sbxkit, which in turn has one for each VMM.
	CgroupParent string `json:"cgroupParent,omitempty"`
	// CPUWeight is that of all VMMs together, against the parent's other children.
	CPUWeight int `json:"cpuWeight,omitempty"`
	// MemoryRoom is how many bytes a VMM may use beside its guest's memory.
	MemoryRoom int64 `json:"memoryRoom,omitempty"`
}

// Spec describes one VM. Exactly one of Boot and Restore is set.
type Spec struct {
	// ID is unique on the host, and made of letters and digits.
	ID string `json:"id"`
	// Dir is an existing directory, private to this VM, for its sockets and links.
	Dir     string   `json:"dir"`
	CPUs    int      `json:"cpus"`
	Memory  int64    `json:"memory"` // bytes, a whole number of MiB
	Drives  []Drive  `json:"drives"` // the guest's vda, vdb and so on
	Boot    *Boot    `json:"boot,omitempty"`
	Restore *Restore `json:"restore,omitempty"`
}

// Drive is a block device.
type Drive struct {
	ID string `json:"id"`
	// Path is the backing file. When empty, the driver supplies a placeholder.
	Path     string `json:"path,omitempty"`
	ReadOnly bool   `json:"readOnly,omitempty"`
	// Durable passes the guest's flushes on to the host's disk.
	Durable bool `json:"durable,omitempty"`
}

// Boot starts a VM from a kernel.
type Boot struct {
	Kernel string `json:"kernel"`
	Initrd string `json:"initrd"`
	// Args follow the console and clock arguments that the driver needs.
	Args []string `json:"args,omitempty"`
	// CPUTemplate is a static Firecracker template's name, or a custom one's JSON.
	CPUTemplate string `json:"cpuTemplate,omitempty"`
	// NeverSaved spares a VM the cost of being ready for a snapshot.
	NeverSaved bool `json:"neverSaved,omitempty"`
}

// Restore starts a VM from a snapshot, whose files it never changes.
type Restore struct {
	Memory string `json:"memory"`
	State  string `json:"state"`
	// SmallPages keeps faults on Memory to one page each, to record a hot set.
	SmallPages bool `json:"smallPages,omitempty"`
	// TrackChanges lets the VM be captured: see Capturer. It cannot start later.
	TrackChanges bool `json:"trackChanges,omitempty"`
}

// Files tie a VMM process to its owner. The caller closes them after Launch.
type Files struct {
	// Output receives the guest's console and the VMM's own messages. It is the
	// write end of a pipe, so the owner sees EOF when the VMM has ended.
	Output *os.File
	// Lifeline is the read end of a pipe. The VMM is killed when the last write
	// end closes, so it cannot outlive an owner that is not its parent.
	Lifeline *os.File
}

// Driver runs VMs on one VMM. Launch and Connect are apart so that the process
// that owns a VM can start beside the VMM instead of before it.
type Driver interface {
	Info() Info
	// Launch starts the VMM's process, reaps it when it ends, and returns its
	// id without waiting for it to listen.
	Launch(spec Spec, files Files) (pid int, err error)
	// Connect waits for the launched VMM, boots or restores the guest, and
	// returns with it running. Any process may call it, once.
	Connect(ctx context.Context, spec Spec) (VM, error)
	// Release removes what a VM that has ended left outside its Dir.
	Release(spec Spec) error
}

// MemoryReporter is a Driver that can tell why some of its VMMs ended.
type MemoryReporter interface {
	// KilledForMemory reports whether the host's kernel is known to have killed the
	// VMM for lack of memory. Call it before Release.
	KilledForMemory(spec Spec) bool
}

// VM is a running guest. It ends when its lifeline is closed.
type VM interface {
	// Dial opens the channel to the agent, waiting until the guest can take it.
	// Call it once.
	Dial(ctx context.Context) (io.ReadWriteCloser, error)
	// Attach puts a file behind a placeholder drive that the guest has not mounted.
	Attach(ctx context.Context, driveID, path string) error
	// Snapshot stops a booted guest for good, and writes its memory as a plain
	// sparse file and its device state. Neither path may exist; both are on
	// Dir's filesystem.
	Snapshot(ctx context.Context, memory, state string) error
	// Close releases this process's connections to the VMM.
	Close() error
}
