package sandbox

import (
	"io"
	"syscall"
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
}
