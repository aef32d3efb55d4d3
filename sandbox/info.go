package sandbox

import "time"

// State is where a sandbox is in its life.
type State string

// The states. A warm sandbox waits in a pool, and a failed one ended without Stop.
const (
	StateStarting State = "starting"
	StateWarm     State = "warm"
	StateRunning  State = "running"
	StatePaused   State = "paused"
	StateFailed   State = "failed"
)

// Cause is why a sandbox ended without Stop.
type Cause string

// The causes.
const (
	CauseTTL      Cause = "ttl"      // its time-to-live ran out
	CauseMemory   Cause = "memory"   // the guest or the host ran out of memory
	CauseDisk     Cause = "disk"     // a disk of the host is full
	CausePanic    Cause = "panic"    // the guest's kernel panicked
	CauseShutdown Cause = "shutdown" // the guest powered off or rebooted
	CauseKilled   Cause = "killed"   // its VMM or supervisor was killed from outside
	CauseError    Cause = "error"    // anything else
)

// Info describes a sandbox.
type Info struct {
	// ID is also the guest's hostname.
	ID       string            `json:"id"`
	Name     string            `json:"name,omitempty"`
	Labels   map[string]string `json:"labels,omitempty"`
	Template string            `json:"template"`
	Digest   string            `json:"digest"`
	// CachedTag says that the store was not asked what Template names now.
	CachedTag bool  `json:"cachedTag,omitempty"`
	State     State `json:"state"`
	// Cause and Reason say why it failed, and Console is its console's last lines then.
	// Of one that is paused, Reason says why this host could not resume it.
	Cause   Cause  `json:"cause,omitempty"`
	Reason  string `json:"reason,omitempty"`
	Console string `json:"console,omitempty"`
	VMM     string `json:"vmm"`
	// PID is its supervisor's.
	PID     int       `json:"pid"`
	VMMPID  int       `json:"vmmPid"`
	Started time.Time `json:"started"`
	Expires time.Time `json:"expires,omitzero"`
	OnTTL   OnTTL     `json:"onTTL,omitempty"`
	// Paused is when it was paused, if it is.
	Paused time.Time `json:"paused,omitzero"`
	Ports  []Port    `json:"ports,omitempty"`
	Allow  []string  `json:"allow,omitempty"`
	// Phases are the parts of the way to ready, in order.
	Phases []Phase `json:"phases,omitempty"`
}

// Phase is one part of a start.
type Phase struct {
	Name string        `json:"name"`
	Took time.Duration `json:"durationNanos"`
}

// PoolStatus describes a Pool at one moment.
type PoolStatus struct {
	Template string `json:"template"`
	// Digest is the version being served, and Lazy says that its pages come on demand.
	Digest string `json:"digest,omitempty"`
	Lazy   bool   `json:"lazy,omitempty"`
	// Ready says that the pool has been full once. Claims do not undo it.
	Ready bool `json:"ready"`
	Size  int  `json:"size"`
	// Idle sandboxes wait for a claim. Stale counts those that a roll has yet to replace.
	Idle  int `json:"idle"`
	Stale int `json:"stale"`
	// Hits and Misses count claims that found a sandbox waiting, and that did not.
	Hits   int64 `json:"hits"`
	Misses int64 `json:"misses"`
	// Failures counts sandboxes that could not be warmed, or died while they waited.
	Failures int64 `json:"failures"`
	// Error is why the last warming or Refresh failed.
	Error string `json:"error,omitempty"`
}

// ChangeKind says what happened to a file.
type ChangeKind string

// The kinds of change.
const (
	Added    ChangeKind = "added"
	Modified ChangeKind = "modified"
	Deleted  ChangeKind = "deleted"
)

// Change is one difference between /project and the directory that it shows.
type Change struct {
	Path string     `json:"path"` // relative to /project
	Kind ChangeKind `json:"kind"`
	Dir  bool       `json:"dir,omitempty"`
}
