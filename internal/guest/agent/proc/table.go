// Package proc starts the guest's commands, and keeps the table of them.
package proc

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Of detached processes that have ended, the table keeps the latest within these.
const (
	maxEnded       = 256
	maxEndedOutput = 8 << 20
)

// Table holds the processes that the agent started. There is one in a guest.
type Table struct {
	children  *children
	namespace namespace
	kernelLog kernelLog

	mu    sync.Mutex
	all   []*process // oldest first
	ended []*process // those that may be dropped, in the order of their ends
}

type process struct {
	// The table's lock guards Ended and Exit.
	wire.Process
	// child is its pid as the agent sees it.
	child  int
	files  *stdio
	output output
	// drained is closed after ended, once the last output has been passed on.
	ended, drained chan struct{}
}

// NewTable starts reaping every child of this process.
func NewTable() *Table {
	t := new(Table)
	t.children = reapChildren(t.readKills)
	return t
}

func (t *Table) add(p *process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.all = append(t.all, p)
}

func (t *Table) finish(p *process, exit wire.Exit) {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer close(p.ended)
	exit.OOMKilled = p.Exit.OOMKilled
	p.Exit, p.Ended = exit, time.Now().UnixNano()
	if !p.Exec.Detach {
		t.drop(p)
		return
	}
	if !p.Exec.Service {
		t.ended = append(t.ended, p)
	}
	held := 0
	for _, q := range t.ended {
		held += q.output.size()
	}
	for len(t.ended) > maxEnded || held > maxEndedOutput && len(t.ended) > 1 {
		held -= t.ended[0].output.size()
		t.drop(t.ended[0])
		t.ended = slices.Delete(t.ended, 0, 1)
	}
}

func (t *Table) drop(p *process) {
	t.all = slices.DeleteFunc(t.all, func(q *process) bool { return q == p })
}

func (t *Table) describe(p *process) wire.Process {
	t.mu.Lock()
	defer t.mu.Unlock()
	return p.Process
}

func (t *Table) processes() []*process {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.all)
}

// find prefers the newest, since a pid may be used again.
func (t *Table) find(pid int) (*process, error) {
	for _, p := range slices.Backward(t.processes()) {
		if p.PID == pid {
			return p, nil
		}
	}
	return nil, fmt.Errorf("%w: %d is not among those that the sandbox was asked to start", errkind.ErrNoProcess, pid)
}

// List sends the table.
func (t *Table) List(m *wire.Messages) error {
	for _, p := range t.processes() {
		row := t.describe(p)
		if err := m.Send(wire.KindEntry, wire.Encode(&row)); err != nil {
			return err
		}
	}
	return nil
}

// Attach serves m until it or the process ends.
func (t *Table) Attach(m *wire.Messages, a *wire.Attach) (wire.Record, error) {
	p, err := t.find(a.PID)
	if err != nil {
		return nil, err
	}
	if a.Stdin && p.files.input == nil {
		return nil, p.noInput()
	}
	defer p.output.listen(m, &wire.Started{PID: p.PID}, a.Replay)()
	if a.NoFollow {
		return nil, nil
	}
	return t.follow(m, p)
}

func (p *process) noInput() error {
	return wire.Invalidf("process %d takes no input: it was started without any, or that has ended", p.PID)
}

// Control returns once any input is in the process's pipe or terminal.
func (t *Table) Control(_ *wire.Messages, c *wire.Control) (wire.Record, error) {
	p, err := t.find(c.PID)
	if err != nil {
		return nil, err
	}
	resize := c.Size != wire.WindowSize{}
	switch {
	case t.describe(p).Ended != 0:
		return nil, fmt.Errorf("%w: %d has ended", errkind.ErrNoProcess, p.PID)
	case resize && !p.Exec.Terminal:
		return nil, wire.Invalidf("process %d has no terminal", p.PID)
	case (len(c.Input) > 0 || c.EndInput) && p.files.input == nil:
		return nil, p.noInput()
	case resize:
		p.files.resize(c.Size)
	}
	if len(c.Input) > 0 {
		if _, err := p.files.input.Write(c.Input); err != nil {
			return nil, p.noInput()
		}
	}
	if c.EndInput {
		p.files.endInput()
	}
	if c.Signal != 0 {
		t.children.signal(p.child, unix.Signal(c.Signal), c.Group)
	}
	return nil, nil
}

// Stop ends every process. With a signal, the recipe's start command is sent that
// first, and has grace in which to end.
func (t *Table) Stop(signal unix.Signal, grace time.Duration) {
	var asked []*process
	for _, p := range t.processes() {
		if signal != 0 && p.Exec.Service && t.children.signal(p.child, signal, false) {
			asked = append(asked, p)
		}
	}
	deadline := time.Now().Add(grace)
	for _, p := range asked {
		select {
		case <-p.ended:
		case <-time.After(time.Until(deadline)):
		}
	}
	t.children.killAll()
}
