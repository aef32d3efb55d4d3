// Package sandbox holds the types and errors of sandboxes, for both ways to reach
// them: package host in this process, and package client through the daemon.
package sandbox

import "github.com/sbxkit/sbxkit/internal/base/errkind"

// Errors that callers can tell apart, with errors.Is.
var (
	// ErrInvalidOption marks a StartOptions, Port or Command that cannot be right.
	ErrInvalidOption = errkind.ErrInvalid
	// ErrNoSandbox means that no sandbox has the id.
	ErrNoSandbox = errkind.ErrNoSandbox
	// ErrStopped means that the sandbox has ended. The message gives the reason.
	ErrStopped = errkind.ErrStopped
	// ErrPaused means that the sandbox must be resumed first.
	ErrPaused = errkind.ErrPaused
	// ErrNotWarm means that no sandbox of the digest waits in the pool.
	ErrNotWarm = errkind.ErrNotWarm
	// ErrVolumeInUse means that a sandbox has the state volume.
	ErrVolumeInUse = errkind.ErrVolumeInUse
	// ErrConflict means that something which only one can have, such as a port, is taken.
	ErrConflict = errkind.ErrConflict
	// ErrRefused means that a request is well formed, but cannot be met as it is:
	// a secret's command fails, say, or the template is too old for it.
	ErrRefused = errkind.ErrRefused
	// ErrNoRoom means that the host cannot hold another sandbox now. The message
	// names what is short. A retry, or another host, may help.
	ErrNoRoom = errkind.ErrNoRoom
	// ErrOutputLimit means that a command passed its MaxOutput and was killed.
	ErrOutputLimit = errkind.ErrOutputLimit
	// ErrIncompatible means that this host cannot restore a template.
	ErrIncompatible = errkind.ErrIncompatible
)
