// Package supervisor is the process that owns one sandbox: its VMM, channel,
// network, ports, secrets and deadline. Everything else is a client of its
// socket, and if it dies, its VM dies.
//
// One goroutine owns the state, and never waits for the guest. Waits run aside,
// and report back as events.
package supervisor

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/provision"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// phase is where a supervisor is. One that is not a sandbox.State is listed as
// the one before it.
type phase string

const (
	starting phase = "starting"
	warm     phase = "warm"
	claiming phase = "claiming"
	running  phase = "running"
	saving   phase = "saving"
	stopping phase = "stopping"
	ended    phase = "ended"
)

var transitions = map[phase][]phase{
	starting: {warm, claiming, stopping},
	warm:     {claiming, stopping},
	claiming: {running, stopping},
	running:  {saving, stopping},
	saving:   {running, stopping},
	stopping: {ended},
}

// answer ends a request.
type answer func(result any, err error)

type supervisor struct {
	spec      control.Spec
	vm        virtualMachine
	guest     agent
	resources *provision.Resources
	dir       string
	// disk is the writable disk, whose name goes if the cache is deleted.
	disk *os.File

	events          chan func()
	asides, replies sync.WaitGroup
	// ctx ends when stopping begins.
	ctx    context.Context
	cancel context.CancelFunc
	// provisioned is closed when the guest has its drives and secrets.
	provisioned chan struct{}
	// claimed yields the name of its state volume, if any, once it has a user.
	claimed chan string
	// counted says that it has an entry in the host's ledger.
	counted bool
	// gone is closed when nothing is left of the sandbox.
	gone chan struct{}

	// The rest belongs to the goroutine in run.
	phase    phase
	record   state.Record
	defaults snapshotfmt.Process
	expiry   *time.Timer
	hasState bool
	// options are the claim's, with the last time-to-live that was set.
	options sandbox.StartOptions
	// queued are the captures that wait for the one under way, and held the
	// commands that wait for the guest to run again, if it is frozen.
	queued, held            []func()
	frozen, pausing, paused bool
	// overdue says that its time is up, and its network closed until it can be paused.
	overdue bool
	// failure is why it stops, or nil if it was asked to.
	failure error
	// asked is set if it stops because a start needed its room.
	asked error
	// atEnd are told whether the end was clean.
	atEnd []func(error)
}

func newSupervisor(spec control.Spec, record state.Record, vm virtualMachine) *supervisor {
	s := &supervisor{
		spec: spec, vm: vm, dir: record.Dir, record: record, phase: starting,
		events: make(chan func()), provisioned: make(chan struct{}), gone: make(chan struct{}), claimed: make(chan string, 1),
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.guest = agent{vm, guest.NewClient(s.open), s}
	// What is logged joins the console, so `sbxpull logs` shows it.
	log := logging.New(log.New(vm.Console(), "supervisor: ", 0).Printf)
	s.resources = &provision.Resources{Dirs: spec.Dirs, ID: record.ID, Config: spec.Bundle.Config, Guest: s.guest, Log: log, VolumeTime: spec.VolumeTime}
	s.resources.Jailed = record.Driver.Jailer != ""
	s.resources.Inherit(spec.Authorities)
	return s
}

// run handles events until the sandbox has ended.
func (s *supervisor) run() {
	for s.phase != ended {
		(<-s.events)()
	}
	close(s.gone)
}

// post hands run an event, and reports whether it was still there to take it.
func (s *supervisor) post(event func()) bool {
	select {
	case s.events <- event:
		return true
	case <-s.gone:
		return false
	}
}

// aside does work that may wait, and then posts its result. Stopping waits for
// it, so it must return soon after s.ctx ends.
func (s *supervisor) aside(work func() error, then func(error)) {
	s.asides.Go(func() {
		err := work()
		s.post(func() { then(err) })
	})
}

func (s *supervisor) enter(next phase) {
	if !slices.Contains(transitions[s.phase], next) {
		panic(fmt.Sprintf("a sandbox cannot go from %s to %s", s.phase, next))
	}
	s.phase = next
}

// flushQueue runs the events that were put off. Each looks at the phase again.
func flushQueue(queue *[]func()) {
	events := *queue
	*queue = nil
	for _, event := range events {
		event()
	}
}

// publish writes the record where listings read it, and returns a copy.
func (s *supervisor) publish() (state.Record, error) { return s.record, s.record.Write() }

// mask hides the sandbox's secrets in what is reported or recorded.
func (s *supervisor) mask(text string) string { return s.resources.Secrets.Set().MaskString(text) }
