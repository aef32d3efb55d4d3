package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/scratch"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// tether is a connection whose end stops the sandbox.
type tether interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
}

// Start restores a sandbox and returns when it is ready. It ends with this
// process, however that ends, unless it is detached. The caller may close
// spec.Hold and spec.Watch afterwards.
func Start(ctx context.Context, spec Spec) (*Sandbox, error) {
	h := handover{Spec: spec, VMM: spec.Driver.Info(), Watched: spec.Watch != nil, Watch: stopwatch{Last: time.Now()}}
	if !spec.Began.IsZero() {
		h.Watch.Last = spec.Began
		h.Watch.lap("template")
	}
	dir, err := createDirectory(spec.Dirs)
	if err != nil {
		return nil, err
	}
	s := &Sandbox{dirs: spec.Dirs, info: Info{ID: filepath.Base(dir.Name())}, exited: make(chan struct{})}
	s.tether, err = launch(&h, dir, s.exited)
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir.Name()), dir.Close())
	}
	_ = dir.Close() // the supervisor holds the lock now

	m := wire.NewMessages(s.tether)
	// Cancelling waits for the handover: without it, the supervisor would not know what to remove.
	_ = s.tether.SetDeadline(time.Now().Add(stopTimeout))
	err = send(m, wire.KindData, &h)
	_ = s.tether.SetDeadline(time.Time{})
	interrupt := context.AfterFunc(ctx, func() { _ = s.tether.SetDeadline(time.Unix(1, 0)) })
	if err == nil {
		err = receive(m, wire.KindDone, &s.info)
	}
	if !interrupt() {
		err = context.Cause(ctx)
	}
	if err == nil {
		return s, nil
	}
	s.cutTether()
	s.AwaitExit()
	if ctx.Err() == nil && !answered(err) {
		err = s.Explain(wire.ErrClosed)
	}
	return nil, err
}

// launch starts the VMM and then, while that loads, the supervisor. It returns
// the socket to the supervisor, and closes exited when that process has.
func launch(h *handover, dir *os.File, exited chan<- struct{}) (*os.File, error) {
	spec, disk := &h.Spec, filepath.Join(dir.Name(), snapshotfmt.FileScratch)
	var err error
	if h.VM, err = machine.RestoreSpec(filepath.Base(dir.Name()), dir.Name(), spec.Bundle, disk); err != nil {
		return nil, err
	}
	h.VM.Restore.SmallPages = spec.SmallPages
	if err := scratch.Take(spec.SpareDir, spec.Bundle.Scratch, disk); err != nil {
		return nil, err
	}
	h.Watch.lap("disk")
	vm, err := machine.Launch(spec.Driver, h.VM)
	if err != nil {
		return nil, err
	}
	h.VMMPID = vm.PID
	h.Watch.lap("launch")
	socket, err := spawn(spec, vm, dir, exited)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("starting the supervisor: %w", err), machine.Own(spec.Driver, vm, nil).Close())
	}
	_, _ = vm.Lifeline.Close(), vm.Output.Close() // the supervisor has them
	return socket, nil
}

func spawn(spec *Spec, vm *machine.Process, dir *os.File, exited chan<- struct{}) (*os.File, error) {
	log, err := os.Create(filepath.Join(dir.Name(), logFile))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	near, far := os.NewFile(uintptr(fds[0]), "supervisor"), os.NewFile(uintptr(fds[1]), "launcher")
	defer far.Close()

	cmd := reexec.Command(processName, filepath.Base(dir.Name()))
	cmd.Dir, cmd.Stderr = "/", log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// Every slot is filled, so that the runtime there takes none of their numbers.
	cmd.ExtraFiles = []*os.File{far, vm.Lifeline, vm.Output, dir, cmp.Or(spec.Hold, log), cmp.Or(spec.Watch, log)}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, near.Close())
	}
	go func() {
		_ = cmd.Wait() // a failure is in the sandbox's record
		close(exited)
	}()
	return near, nil
}

// AwaitExit is for the caller of Start, before it removes the template's files:
// a stopped sandbox's supervisor may still be making a spare disk beside them.
func (s *Sandbox) AwaitExit() {
	select {
	case <-s.exited:
	case <-time.After(stopTimeout):
	}
}

// Tether makes a detached sandbox end with this process.
func (s *Sandbox) Tether(ctx context.Context) error {
	conn, err := s.dial()
	if err != nil {
		return s.Explain(err)
	}
	if err := exchange(ctx, conn, order{Verb: verbTether}, new(any)); err != nil {
		_ = conn.Close()
		return s.Explain(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tether != nil {
		return errors.Join(wire.NewMessages(conn).Send(wire.KindEnd, nil), conn.Close())
	}
	s.tether = conn
	return nil
}

// Detach lets the sandbox outlive this process.
func (s *Sandbox) Detach() error {
	tether := s.takeTether()
	if tether == nil {
		return nil
	}
	defer tether.Close()
	if wire.NewMessages(tether).Send(wire.KindEnd, nil) != nil {
		return s.Explain(wire.ErrClosed)
	}
	return nil
}

// cutTether stops a sandbox that was not detached, and waits until it is gone.
func (s *Sandbox) cutTether() {
	tether := s.takeTether()
	if tether == nil {
		return
	}
	defer tether.Close()
	// A supervisor that has ended fails these, which is as good.
	_ = tether.SetDeadline(time.Now().Add(stopTimeout))
	_ = wire.NewMessages(tether).Send(wire.KindSignal, nil)
	_, _ = io.Copy(io.Discard, tether)
}

func (s *Sandbox) takeTether() tether {
	s.mu.Lock()
	defer s.mu.Unlock()
	tether := s.tether
	s.tether = nil
	return tether
}
