package sandbox

import (
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// Command is a program to run in a sandbox. No shell reads Argv.
type Command struct {
	Argv []string
	// Env (KEY=VALUE), User and Workdir apply over the sandbox's.
	Env           []string
	User, Workdir string
	// A nil Stdin is empty, and nil outputs are discarded. Output is passed on as
	// it comes, and the program waits for a slow writer. Exec does not wait for a
	// Read of Stdin that is blocked when the program ends.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// MaxOutput, if not zero, kills a program that writes more bytes than this.
	MaxOutput int64
	// Terminal runs the program on a PTY, whose output all goes to Stdout.
	Terminal *Terminal
	// Signals are sent to the program's process group.
	Signals <-chan syscall.Signal

	// Timeout, if not zero, is when the guest kills the program's process group.
	Timeout time.Duration
	// Tag is any text by which to know the program among the sandbox's processes.
	Tag string
	// ExistingWorkdir refuses a Workdir that is missing, which would otherwise be made.
	ExistingWorkdir bool
	// Detach lets the program run on when Exec returns early, and through a pause
	// or a fork. The last 256 KiB of its output are kept, and then its exit.
	Detach bool
	// OpenStdin gives the program an input though Stdin is nil, to be fed by its pid.
	OpenStdin bool
	// Started, if set, is called with the program's pid, before any of its output.
	Started func(pid int)
}

// CheckSpawn reports a field that would be lost on a command that nobody follows.
func (c Command) CheckSpawn() error {
	if c.Stdin != nil || c.Stdout != nil || c.Stderr != nil || c.Signals != nil || c.Started != nil || c.MaxOutput != 0 {
		return errkind.Invalid(errors.New("a spawned command has no streams, and so no limit on its output: attach to it"))
	}
	return nil
}

// Terminal describes a PTY.
type Terminal struct {
	Size   WindowSize
	Resize <-chan WindowSize
}

// WindowSize is a terminal's size in characters.
type WindowSize = struct{ Rows, Cols int }

// Exit is how a command ended.
type Exit struct {
	// Code is its status, or 128 plus the signal that ended it.
	Code int `json:"code"`
	// OutOfMemory and DiskFull are likely causes of a failure.
	OutOfMemory bool `json:"outOfMemory,omitempty"`
	DiskFull    bool `json:"diskFull,omitempty"`
	// Signal is the one that ended it, or 0.
	Signal int `json:"signal,omitempty"`
	// TimedOut says that it was killed at its Timeout.
	TimedOut bool `json:"timedOut,omitempty"`
	// OOMKilled names the last of its processes that was killed for lack of memory.
	OOMKilled string `json:"oomKilled,omitempty"`
}
