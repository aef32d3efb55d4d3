package host

import "github.com/sbxkit/sbxkit/sandbox"

// Package sandbox defines and describes these types.
//
//nolint:revive // each has its comment there
type (
	StartOptions    = sandbox.StartOptions
	Port            = sandbox.Port
	Secret          = sandbox.Secret
	Injection       = sandbox.Injection
	SandboxInfo     = sandbox.Info
	State           = sandbox.State
	Phase           = sandbox.Phase
	PoolStatus      = sandbox.PoolStatus
	Command         = sandbox.Command
	Terminal        = sandbox.Terminal
	WindowSize      = sandbox.WindowSize
	Exit            = sandbox.Exit
	Change          = sandbox.Change
	Update          = sandbox.Update
	Stats           = sandbox.Stats
	SnapshotOptions = sandbox.SnapshotOptions
	Snapshot        = sandbox.Snapshot
	ChangeKind      = sandbox.ChangeKind
	Process         = sandbox.Process
	Attachment      = sandbox.Attachment
	Control         = sandbox.Control
	Usage           = sandbox.Usage
	Access          = sandbox.Access
	FileInfo        = sandbox.FileInfo
	FileEvent       = sandbox.FileEvent
	ReadOptions     = sandbox.ReadOptions
	WriteOptions    = sandbox.WriteOptions
	WatchOptions    = sandbox.WatchOptions
	Limits          = sandbox.Limits
	Room            = sandbox.Room
	Resource        = sandbox.Resource
	Watcher         = sandbox.Watcher
)

// The values of State and ChangeKind.
const (
	StateStarting = sandbox.StateStarting
	StateWarm     = sandbox.StateWarm
	StateRunning  = sandbox.StateRunning
	StateFailed   = sandbox.StateFailed
	StatePaused   = sandbox.StatePaused
	Added         = sandbox.Added
	Modified      = sandbox.Modified
	Deleted       = sandbox.Deleted
)

// Package sandbox describes these errors.
var (
	ErrInvalidOption = sandbox.ErrInvalidOption
	ErrNoSandbox     = sandbox.ErrNoSandbox
	ErrStopped       = sandbox.ErrStopped
	ErrPaused        = sandbox.ErrPaused
	ErrNotWarm       = sandbox.ErrNotWarm
	ErrVolumeInUse   = sandbox.ErrVolumeInUse
	ErrConflict      = sandbox.ErrConflict
	ErrRefused       = sandbox.ErrRefused
	ErrNoRoom        = sandbox.ErrNoRoom
	ErrOutputLimit   = sandbox.ErrOutputLimit
	ErrNoProcess     = sandbox.ErrNoProcess
	ErrIncompatible  = sandbox.ErrIncompatible
)

// ParsePort is sandbox.ParsePort.
func ParsePort(s string) (Port, error) { return sandbox.ParsePort(s) }

// ParseSecret is sandbox.ParseSecret.
func ParseSecret(s string) (Secret, error) { return sandbox.ParseSecret(s) }
