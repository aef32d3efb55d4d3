package sandbox

import (
	"io"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// ErrNoProcess means that a pid is not in the sandbox's table, or that its process
// has ended and the request needs a running one.
var ErrNoProcess = errkind.ErrNoProcess

// Process is a command that runs in a sandbox, or a detached one that ended lately.
// All of it is the guest's word.
type Process struct {
	// PID is the one that programs in the guest see.
	PID     int      `json:"pid"`
	Argv    []string `json:"argv"`
	Env     []string `json:"env,omitempty"`
	User    string   `json:"user,omitempty"`
	Workdir string   `json:"workdir"`
	Tag     string   `json:"tag,omitempty"`
	// Start marks the recipe's start command.
	Start    bool      `json:"start,omitempty"`
	Detached bool      `json:"detached,omitempty"`
	Terminal bool      `json:"terminal,omitempty"`
	Started  time.Time `json:"started"`
	// Ended and Exit are zero while it runs.
	Ended time.Time `json:"ended,omitzero"`
	Exit  *Exit     `json:"exit,omitempty"`
	// OOMKilled names the last of its processes that was killed for lack of memory.
	OOMKilled string `json:"oomKilled,omitempty"`
}

// Attachment connects a caller to a process, as the same fields of a Command do.
type Attachment struct {
	// Replay begins with the last 256 KiB that a detached process wrote.
	Replay bool
	// NoFollow returns after that, with a zero Exit.
	NoFollow bool
	// The end of Stdin is the end of the process's input.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// MaxOutput, if not zero, ends the attachment after this many bytes.
	MaxOutput int64
	Signals   <-chan syscall.Signal
	Resize    <-chan WindowSize
	// Started, if set, is called before any output, once none can be missed.
	Started func(pid int)
}

// Control is what to do to a running process, in the order of its fields.
type Control struct {
	// Resize sets the size of its terminal, unless it is zero.
	Resize WindowSize
	Input  []byte
	// EndInput closes its input, or on a terminal types Ctrl-D.
	EndInput bool
	// Signal, unless it is zero, goes to the process alone, or with Group to its process group.
	Signal syscall.Signal
	Group  bool
}

// Usage is the guest's own account of its resources. Sizes are in bytes.
type Usage struct {
	CPUs int `json:"cpus"`
	// CPUBusy and CPUIdle are sums over all CPUs since the template booted.
	CPUBusy         time.Duration `json:"cpuBusyNanos"`
	CPUIdle         time.Duration `json:"cpuIdleNanos"`
	Memory          int64         `json:"memory"`
	MemoryAvailable int64         `json:"memoryAvailable"`
	MemoryCached    int64         `json:"memoryCached"`
	// Disk is the writable disk, without the image.
	Disk     int64 `json:"disk"`
	DiskUsed int64 `json:"diskUsed"`
}
