package control

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/room"
	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// Spec says what to restore. Its paths are absolute.
type Spec struct {
	Dirs   home.Dirs
	Driver vmm.Driver `json:"-"`
	Bundle snapshotfmt.Bundle
	// Executable, if set, is the program that supervises, in place of this one.
	Executable string `json:"-"`
	// Template and Digest name the bundle in listings. CachedTag says that the
	// store was not asked what Template names now.
	Template, Digest string
	CachedTag        bool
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
	// Origin is the template. Unless Parent has its own links to them, its files
	// are those of the cache's Entry.
	Origin capture.Template
	Entry  string
	// FirstTTL, if set, stands in for Options.TTL until a resume.
	FirstTTL time.Duration `json:",omitempty"`
	// Parent, if set, is the capture that Bundle is made of. The launcher links
	// it into the sandbox's directory, and sets Inherits.
	Parent   *capture.Capture `json:"-"`
	Inherits bool
	// Authorities are Parent's.
	Authorities inject.Authorities
	// Resume, if set, is the id of the paused sandbox that this one continues. Its
	// guest has the state volume mounted if VolumeTime is set.
	Resume     string
	VolumeTime time.Time `json:",omitzero"`
	// Node, if set, must have room for the sandbox. Waiting ones give way to it,
	// unless it is a pool's Refill.
	Node   *room.Node `json:"-"`
	Refill bool       `json:"-"`
	// Warm leaves the sandbox waiting for Claim, and ignores Options, which are bound.
	Warm    bool
	Options sandbox.StartOptions
}

// Handover is what a launcher sends its new supervisor, which answers when the
// sandbox is ready. The launcher's socket is then a tether: the sandbox stops
// when it closes, unless a wire.KindEnd came first.
type Handover struct {
	Spec    Spec
	VMM     vmm.Info
	VM      vmm.Spec
	VMMPID  int
	Watched bool
	// Counted says that the sandbox has an entry in its host's ledger.
	Counted bool
	// Tethered is Options.Ephemeral, which has no JSON.
	Tethered bool
	Watch    Stopwatch
}

// The descriptors that a supervisor inherits.
const (
	LauncherFD = 3 + iota
	LifelineFD
	OutputFD
	DirectoryFD
	HoldFD
	WatchFD
)

// Stopwatch times consecutive phases.
type Stopwatch struct {
	Last   time.Time
	Phases []sandbox.Phase
}

// Lap ends a phase.
func (w *Stopwatch) Lap(name string) {
	now := time.Now()
	w.Phases, w.Last = append(w.Phases, sandbox.Phase{Name: name, Took: now.Sub(w.Last)}), now
}

// Hand gives a supervisor that has just been started its sandbox, and returns
// when that is ready. exited is closed when the supervisor's process has ended.
func Hand(ctx context.Context, h *Handover, launcher *os.File, exited <-chan struct{}) (*Client, error) {
	c := &Client{dirs: h.Spec.Dirs, id: h.VM.ID, dir: h.VM.Dir, exited: exited}
	m := wire.NewMessages(launcher)
	// Cancelling waits for the handover: without it, the supervisor would not know what to remove.
	_ = launcher.SetDeadline(time.Now().Add(stopTimeout))
	err := Send(m, wire.KindData, h)
	_ = launcher.SetDeadline(time.Time{})
	interrupt := context.AfterFunc(ctx, func() { _ = launcher.SetDeadline(time.Unix(1, 0)) })
	if err == nil {
		err = Receive(m, wire.KindDone, &c.record)
	}
	if !interrupt() {
		err = context.Cause(ctx)
	}
	c.tether = hold(launcher)
	if err == nil && !slices.Equal(c.record.Capabilities, Capabilities()) {
		c.cutTether()
		return nil, fmt.Errorf("the supervisor %s is of another release than this program: install them together", h.Spec.Executable)
	}
	if err == nil {
		return c, nil
	}
	c.cutTether()
	c.AwaitExit()
	if ctx.Err() == nil && !answered(err) {
		err = c.Explain(wire.ErrClosed)
	}
	return nil, err
}
