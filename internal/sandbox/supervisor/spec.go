// Package supervisor restores sandboxes. One supervisor process owns each: its
// VMM, channel, network, ports, secrets and deadline. Everything else is a client
// of its socket, and if it dies, its VM dies.
package supervisor

import (
	"os"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// Spec says what to restore. Its paths are absolute.
type Spec struct {
	Dirs   home.Dirs
	Driver vmm.Driver `json:"-"`
	Bundle snapshotfmt.Bundle
	// Template and Digest name the bundle in listings.
	Template, Digest string
	// HotFile, if set, lists the pages to read ahead.
	HotFile string
	// SpareDir, if set, holds spare copies of the scratch disk.
	SpareDir string
	// Hold, if set, stays open for as long as the sandbox runs.
	Hold *os.File `json:"-"`
	// Watch, if set, stops the sandbox by giving a reason, or by its end.
	Watch *os.File `json:"-"`
	// Began, if set, is when the search for the template began.
	Began time.Time
	// SmallPages is for recording a hot set.
	SmallPages bool
	// Warm leaves the sandbox waiting for Claim, and ignores Options.
	Warm    bool
	Options Options
}

// Options are what one user of a sandbox chooses. Paths are absolute, and
// secrets are bound.
type Options struct {
	// Env, User and Workdir apply over the template's, to every command.
	Env           []string
	User, Workdir string
	Ports         []Port
	Network       egress.Policy
	// AuditLog is where network decisions go. The default is in Dirs.Logs.
	AuditLog string
	Secrets  []secret.Spec
	// Project is a directory to show, and State the name of a volume.
	Project         string
	ProjectWritable bool
	AllowHome       bool
	State           string
	StateSize       int64
	TTL             time.Duration
	// CachedTag says that the store was not asked what the template's tag names now.
	CachedTag bool
}

// Port is a listener on the host that leads to a port on the guest's loopback.
type Port struct {
	// Address is HOST:PORT. Asking for port 0 takes a free one.
	Address string `json:"address"`
	Guest   int    `json:"guest"`
}

// State is where a sandbox is in its life.
type State string

// The states. A Warm sandbox waits in a pool.
const (
	Starting State = "starting"
	Warm     State = "warm"
	Running  State = "running"
	Failed   State = "failed"
)

// Info describes a sandbox. It holds nothing secret, since it is kept in a file.
type Info struct {
	ID        string    `json:"id"`
	Template  string    `json:"template"`
	Digest    string    `json:"digest"`
	CachedTag bool      `json:"cachedTag,omitempty"`
	State     State     `json:"state"`
	Reason    string    `json:"reason,omitempty"` // why it Failed
	VMM       string    `json:"vmm"`
	PID       int       `json:"pid"` // the supervisor's
	VMMPID    int       `json:"vmmPid"`
	Started   time.Time `json:"started"`
	Expires   time.Time `json:"expires,omitzero"`
	Ports     []Port    `json:"ports,omitempty"`
	Phases    []Phase   `json:"phases,omitempty"`
}

// Phase is one part of the way to ready.
type Phase struct {
	Name string        `json:"name"`
	Took time.Duration `json:"nanos"`
}

// stopwatch times consecutive phases.
type stopwatch struct {
	Last   time.Time
	Phases []Phase
}

func (w *stopwatch) lap(name string) {
	now := time.Now()
	w.Phases, w.Last = append(w.Phases, Phase{name, now.Sub(w.Last)}), now
}
