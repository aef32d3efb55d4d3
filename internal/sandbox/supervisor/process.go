package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/prefetch"
	"github.com/sbxkit/sbxkit/internal/node/scratch"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/provision"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// ProcessName is the name under which a program that links this package is a supervisor.
	ProcessName = "sbx-supervisor"

	// quietTime keeps cleaning up away from a sandbox's first command.
	quietTime         = 300 * time.Millisecond
	lazyHeadStart     = time.Second
	hostCheckInterval = 2 * time.Second
)

func init() { reexec.Register(ProcessName, main) }

func inherited(fd int, name string) *os.File {
	unix.CloseOnExec(fd) // a secret's command must not keep the VM alive
	return os.NewFile(uintptr(fd), name)
}

func main() int {
	launcher := inherited(control.LauncherFD, "launcher")
	process := &machine.Process{Lifeline: inherited(control.LifelineFD, "lifeline"), Output: inherited(control.OutputFD, "output")}
	dir, hold, watch := inherited(control.DirectoryFD, "directory"), inherited(control.HoldFD, "hold"), inherited(control.WatchFD, "watch")
	defer runtime.KeepAlive([]*os.File{launcher, dir, hold, watch})
	messages := wire.NewMessages(launcher)
	var h control.Handover
	if control.Receive(messages, wire.KindData, &h) != nil {
		return 1 // the launcher died; its directory is swept by the next command
	}
	driver, err := platform.Driver(h.VMM)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	process.Spec, process.PID = h.VM, h.VMMPID
	vm := realMachine{machine.Own(driver, process, nil), driver, h.VMMPID, new(atomic.Value)}
	s := newSupervisor(h.Spec, state.Record{Capabilities: control.Capabilities(), Dir: h.VM.Dir, Driver: h.VMM, VM: h.VM, Info: sandbox.Info{
		ID: h.VM.ID, Template: h.Spec.Template, Digest: h.Spec.Digest, CachedTag: h.Spec.CachedTag, State: sandbox.StateStarting,
		VMM: h.VMM.Name, PID: os.Getpid(), VMMPID: h.VMMPID, Started: time.Now(),
	}}, vm)
	if h.Spec.Entry != "" {
		s.record.Source = h.Spec.Origin.Ref
	}
	var noDisk error
	s.disk, noDisk = os.Open(state.Disk(h.Spec.Dirs, h.VM.ID))
	s.counted = h.Counted
	go s.run()
	// A resume that has begun is seen through, or a kill could leave neither sandbox.
	if h.Spec.Resume == "" || h.Tethered {
		go s.followOwner(messages)
	}
	go s.followSignals()
	go s.prefetch()
	go s.followHost(h.VM.Dir, vm)
	if h.Counted {
		go s.followUse(vm)
	}
	if h.Watched {
		go s.followTemplate(watch)
	}
	// Only the sandbox's owner can enter its directory.
	listener, err := unixsock.Listen(filepath.Join(h.VM.Dir, state.SocketFile))
	if err == nil {
		s.resources.Hold(listener)
		go provision.Serve(listener, s.serve)
	}
	var chores sync.WaitGroup
	s.ask(func(reply answer) {
		if !s.abandon(cmp.Or(err, noDisk), reply) {
			s.start(&h.Watch, reply)
		}
	}, func(record any, err error) {
		if s.replyOn(messages)(record, err); err == nil {
			chores.Go(s.cleanUp)
		}
	})
	<-s.gone
	// Shutdown, unlike Close, works while another goroutine is reading.
	_, _ = unix.Shutdown(control.WatchFD, unix.SHUT_RDWR), unix.Shutdown(control.LauncherFD, unix.SHUT_RDWR)
	chores.Wait()
	time.AfterFunc(time.Second, func() { os.Exit(0) }) // a client may never read its answer
	s.replies.Wait()
	return 0
}

func (s *supervisor) followSignals() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	<-signals
	s.fail(nil)
}

// followHost stops a sandbox whose directory was deleted, since nobody else could.
func (s *supervisor) followHost(dir string, vm realMachine) {
	// A killed VMM takes a while to end, so the count that is kept is one look old.
	for kills := oomKills(); vm.Err() == nil; time.Sleep(hostCheckInterval) {
		vm.kills.Store(kills)
		kills = oomKills()
		if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
			s.fail(nil)
		}
	}
}

// followTemplate stops a lazily started sandbox once its pages cannot be had.
func (s *supervisor) followTemplate(watch io.Reader) {
	text, _ := io.ReadAll(io.LimitReader(watch, 4096)) // its end is a reason too
	reason := cmp.Or(strings.TrimSpace(string(text)), "the process that served them has ended")
	s.fail(fmt.Errorf("the template's pages could not be read: %s", reason))
}

// prefetch lets a lazily started guest have its first moments alone: through FUSE
// each page is a request, and the guest's own faults would queue behind them.
func (s *supervisor) prefetch() {
	if s.spec.SmallPages && !s.spec.Warm {
		<-s.provisioned
		time.Sleep(lazyHeadStart)
	}
	prefetch.Hot(s.spec.Bundle, s.spec.HotFile)
}

// cleanUp does for the next start what would have slowed this one. If it
// fails, that start is slower and no more.
func (s *supervisor) cleanUp() {
	select {
	case <-time.After(quietTime):
	case <-s.gone:
	}
	if s.ctx.Err() == nil {
		s.linkTemplate()
	}
	_, _ = state.Sweep(s.spec.Dirs)
	_ = scratch.Refill(s.spec.SpareDir, s.spec.Bundle.Scratch)
}
