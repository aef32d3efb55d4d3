package wire

import "time"

// KeptOutput is how much of a detached process's latest output the agent keeps.
const KeptOutput = 256 << 10

// Exec runs a program.
type Exec struct {
	Argv []string
	Env  []string // of two values for one key, the later holds
	User string
	Dir  string
	// Stdin gives the program an input that stays open until KindEnd; otherwise
	// that is /dev/null.
	Stdin bool
	// Terminal runs the program on a PTY of the given Size.
	Terminal bool
	Size     WindowSize
	// KeepRunning lets the program outlive its stream.
	KeepRunning bool

	// Detach is KeepRunning from an agent that keeps the output, and sends the pid.
	Detach bool
	// Announce asks for KindStarted in any case.
	Announce bool
	// Timeout, if not zero, is when the program's process group is killed.
	Timeout time.Duration
	Tag     string
	// ExistingDir refuses a missing Dir, which would otherwise be made.
	ExistingDir bool
	// Service marks the recipe's start command.
	Service bool
	// Init makes the program the first of a PID namespace, which later ones join.
	Init bool
}

func (e *Exec) fields(c *codec) {
	list(c, &e.Argv, text)
	list(c, &e.Env, text)
	text(c, &e.User)
	text(c, &e.Dir)
	flag(c, &e.Stdin)
	flag(c, &e.Terminal)
	nested(c, &e.Size)
	flag(c, &e.KeepRunning)
	flag(c, &e.Detach)
	flag(c, &e.Announce)
	number(c, &e.Timeout)
	text(c, &e.Tag)
	flag(c, &e.ExistingDir)
	flag(c, &e.Service)
	flag(c, &e.Init)
}

// WindowSize is a terminal's size in characters.
type WindowSize struct{ Rows, Cols int }

func (w *WindowSize) fields(c *codec) {
	number(c, &w.Rows)
	number(c, &w.Cols)
}

// Started is the payload of KindStarted.
type Started struct{ PID int }

func (s *Started) fields(c *codec) { number(c, &s.PID) }

// Exit is how a program ended.
type Exit struct {
	// Code is its status, or 128 plus the signal that ended it.
	Code int
	// OutOfMemory and DiskFull are likely causes of a failure.
	OutOfMemory, DiskFull bool
	Signal                int // that ended it, or 0
	TimedOut              bool
	// OOMKilled names the last of its processes that was killed for lack of memory.
	OOMKilled string
}

func (e *Exit) fields(c *codec) {
	number(c, &e.Code)
	flag(c, &e.OutOfMemory)
	flag(c, &e.DiskFull)
	number(c, &e.Signal)
	flag(c, &e.TimedOut)
	text(c, &e.OOMKilled)
}

// Process is a row of the agent's table.
type Process struct {
	// PID is the one that the guest's commands see.
	PID int
	// Exec is its request, with Dir as it was resolved.
	Exec           Exec
	Started, Ended int64 // Unix nanoseconds; Ended is 0 while it runs
	// Exit has only OOMKilled while it runs.
	Exit Exit
}

func (p *Process) fields(c *codec) {
	number(c, &p.PID)
	nested(c, &p.Exec)
	number(c, &p.Started)
	number(c, &p.Ended)
	nested(c, &p.Exit)
}

// Attach joins a process of the table. After KindStarted the stream is as an
// Exec's, but its end leaves the process running.
type Attach struct {
	PID int
	// Replay sends the kept output first, and NoFollow ends there.
	Replay, NoFollow bool
	// Stdin says that KindData will follow.
	Stdin bool
}

func (a *Attach) fields(c *codec) {
	number(c, &a.PID)
	flag(c, &a.Replay)
	flag(c, &a.NoFollow)
	flag(c, &a.Stdin)
}

// Control acts on a running process of the table, in the order of its fields.
type Control struct {
	PID      int
	Size     WindowSize // unless it is zero
	Input    []byte
	EndInput bool
	Signal   int // or 0
	// Group sends Signal to the process's group, and not to it alone.
	Group bool
}

func (r *Control) fields(c *codec) {
	number(c, &r.PID)
	nested(c, &r.Size)
	text(c, &r.Input)
	flag(c, &r.EndInput)
	number(c, &r.Signal)
	flag(c, &r.Group)
}

// Usage is the guest's own account of its resources, in bytes.
type Usage struct {
	CPUs int
	// CPUBusy and CPUIdle are sums over all CPUs since the boot.
	CPUBusy, CPUIdle                      time.Duration
	Memory, MemoryAvailable, MemoryCached int64
	Disk, DiskUsed                        int64
}

func (u *Usage) fields(c *codec) {
	number(c, &u.CPUs)
	number(c, &u.CPUBusy)
	number(c, &u.CPUIdle)
	number(c, &u.Memory)
	number(c, &u.MemoryAvailable)
	number(c, &u.MemoryCached)
	number(c, &u.Disk)
	number(c, &u.DiskUsed)
}
