package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/scratch"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	processName = "sbx-supervisor"

	// restoreTimeout bounds each step that waits for the VMM or the agent.
	restoreTimeout = 2 * time.Minute
	// flushTimeout is how long a guest gets to put its state volume in order.
	flushTimeout = 30 * time.Second
	// quietTime keeps housekeeping away from a sandbox's first command.
	quietTime = 300 * time.Millisecond
)

// errAsked is the end of a sandbox that did not fail.
var errAsked = errors.New("the sandbox was stopped")

func init() { reexec.Register(processName, supervise) }

// supervisor is the state of the process that owns a sandbox.
type supervisor struct {
	spec    Spec
	machine *machine.Machine
	// ctx ends, with the reason, when the sandbox is to stop.
	ctx  context.Context
	stop context.CancelCauseFunc
	// furnished is closed when the guest has its drives and secrets.
	furnished chan struct{}
	// gone is closed when nothing is left of the sandbox; endErr is then set.
	gone   chan struct{}
	endErr error
	// orders is read-locked while one is being answered.
	orders sync.RWMutex

	// claiming is held while a warm sandbox is claimed.
	claiming sync.Mutex

	mu       sync.Mutex
	record   record
	defaults snapshotfmt.Process
	held     []io.Closer // listeners and locks
	secrets  []string
	hasState bool
	expiry   *time.Timer
}

func inherited(fd int, name string) *os.File {
	unix.CloseOnExec(fd) // a secret's command must not keep the VM alive
	return os.NewFile(uintptr(fd), name)
}

func supervise() int {
	launcher := inherited(launcherFD, "launcher")
	process := &machine.Process{Lifeline: inherited(lifelineFD, "lifeline"), Output: inherited(outputFD, "output")}
	dir, hold, watch := inherited(directoryFD, "directory"), inherited(holdFD, "hold"), inherited(watchFD, "watch")
	defer dir.Close()
	defer hold.Close()
	defer watch.Close()
	defer launcher.Close()
	messages := wire.NewMessages(launcher)
	var h handover
	if receive(messages, wire.KindData, &h) != nil {
		return 1 // the launcher died; its directory is swept by the next command
	}
	driver, err := platform.Driver(h.VMM)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	process.Spec, process.PID = h.VM, h.VMMPID
	s := &supervisor{spec: h.Spec, machine: machine.Own(driver, process, nil), record: record{
		Driver: h.VMM, VM: h.VM,
		Info: Info{
			ID: h.VM.ID, Template: h.Spec.Template, Digest: h.Spec.Digest, State: Starting,
			VMM: h.VMM.Name, PID: os.Getpid(), VMMPID: h.VMMPID, Started: time.Now(),
		},
	}}
	s.furnished, s.gone = make(chan struct{}), make(chan struct{})
	s.ctx, s.stop = context.WithCancelCause(context.Background())
	go s.followOwner(messages)
	go s.followSignals()
	if h.Watched {
		go s.followTemplate(watch)
	}

	var chores sync.WaitGroup
	if err = s.restore(&h.Watch); err == nil {
		reply(messages, s.info(), nil)
		chores.Go(s.cleanUp)
		s.awaitEnd()
	} else if s.ctx.Err() != nil {
		err = context.Cause(s.ctx)
	}
	s.stop(errAsked)
	s.tearDown()
	if err != nil {
		reply(messages, nil, s.refusal(err))
	}
	// Shutdown, unlike Close, works while another goroutine is reading.
	_, _ = unix.Shutdown(watchFD, unix.SHUT_RDWR), unix.Shutdown(launcherFD, unix.SHUT_RDWR)
	chores.Wait()
	s.orders.Lock() // for good: the answers are out
	return 0
}

// followOwner stops the sandbox when the process at the other end does, unless it detaches.
func (s *supervisor) followOwner(m *wire.Messages) {
	if kind, _, err := m.Receive(); err != nil || kind != wire.KindEnd {
		s.stop(errAsked)
		<-s.gone
	}
}

func (s *supervisor) followSignals() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	<-signals
	s.stop(errAsked)
}

// followTemplate stops a lazily started sandbox once its pages cannot be had.
func (s *supervisor) followTemplate(watch io.Reader) {
	text, _ := io.ReadAll(io.LimitReader(watch, 4096)) // its end is a reason too
	reason := strings.TrimSpace(string(text))
	if reason == "" {
		reason = "the process that served them has ended"
	}
	s.stop(fmt.Errorf("the template's pages could not be read: %s", reason))
}

// awaitEnd returns when the sandbox is to stop, having recorded any failure.
func (s *supervisor) awaitEnd() {
	lost := make(chan error, 1)
	go func() { lost <- s.machine.Channel().Wait() }()
	select {
	case err := <-lost:
		err = s.machine.Explain(err)
		// A page that cannot be read kills the VMM; the reason for that comes separately.
		select {
		case <-s.ctx.Done():
		case <-time.After(50 * time.Millisecond):
			s.stop(err)
		}
	case <-s.ctx.Done():
	}
	if cause := context.Cause(s.ctx); !errors.Is(cause, errAsked) {
		record{Info: s.info()}.recordFailure(s.spec.Dirs, s.mask(cause.Error()))
	}
}

// cleanUp does for the next start what would have slowed this one. If it
// fails, that start is slower and no more.
func (s *supervisor) cleanUp() {
	select {
	case <-time.After(quietTime):
	case <-s.gone:
	}
	_, _ = Sweep(s.spec.Dirs)
	_ = scratch.Refill(s.spec.SpareDir, s.spec.Bundle.Scratch)
}

func (s *supervisor) tearDown() {
	defer close(s.gone)
	s.claiming.Lock() // a claim under way sees ctx end
	defer s.claiming.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hasState && s.machine.Err() == nil {
		ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
		defer cancel()
		if err := s.machine.Guest.Flush(ctx, 0, 0); err != nil {
			s.endErr = fmt.Errorf("the sandbox was stopped, but its state volume may lack the last writes: %w", err)
			// A time-to-live or a signal has no caller to tell. The guest's own words may hold a secret.
			record{Info: s.record.Info}.recordFailure(s.spec.Dirs, "its state volume was not flushed, and may lack the last writes")
		}
	}
	s.endErr = errors.Join(s.endErr, s.machine.Close())
	for _, c := range s.held {
		_ = c.Close() // none of them buffers
	}
	// Without a record, a kill from here on is not reported as a failure.
	_ = os.Remove(filepath.Join(s.record.VM.Dir, recordFile))
	s.endErr = errors.Join(s.endErr, os.RemoveAll(s.record.VM.Dir))
}

// hold keeps c open until the VMM has ended.
func (s *supervisor) hold(c io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.held = append(s.held, c)
}

func (s *supervisor) info() Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record.Info
}

// publish changes the sandbox's Info and writes it where listings read it.
func (s *supervisor) publish(change func(*Info)) (Info, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return Info{}, context.Cause(s.ctx)
	}
	change(&s.record.Info)
	return s.record.Info, s.record.write(filepath.Join(s.record.VM.Dir, recordFile))
}
