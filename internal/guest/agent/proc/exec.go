package proc

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// outputGrace is how long output is still awaited once a command has ended. What
// it leaves running may hold its pipes open for ever.
const outputGrace = 250 * time.Millisecond

// Exec starts a program, and serves m until either ends.
func (t *Table) Exec(m *wire.Messages, e *wire.Exec) (wire.Record, error) {
	e.Detach = e.Detach || e.KeepRunning
	p, status, err := t.start(e)
	if err != nil {
		return nil, err
	}
	var greeting wire.Record
	if e.Detach || e.Announce {
		greeting = &wire.Started{PID: p.PID}
	}
	defer p.output.listen(m, greeting, false)()
	go t.supervise(p, status)
	exit, err := t.follow(m, p)
	if err != nil && !e.Detach {
		// It leaves the table now, so that a fork never lists what is only dying there.
		t.mu.Lock()
		t.drop(p)
		t.mu.Unlock()
		t.children.signal(p.child, unix.SIGKILL, true)
	}
	return exit, err
}

func (t *Table) start(e *wire.Exec) (*process, <-chan unix.WaitStatus, error) {
	cmd, err := resolveCommand(e)
	if err != nil {
		return nil, nil, err
	}
	files, err := openStdio(e, cmd.account)
	if err != nil {
		return nil, nil, err
	}
	p := &process{Process: wire.Process{Exec: *e, Started: time.Now().UnixNano()}, files: files, ended: make(chan struct{}), drained: make(chan struct{})}
	if p.Exec.Dir = cmd.dir; e.Detach {
		p.output.keep = wire.KeptOutput
	}
	attr := &syscall.ProcAttr{
		Dir: cmd.dir, Env: cmd.env, Files: files.child[:],
		Sys: &syscall.SysProcAttr{
			Setsid: true, Setctty: e.Terminal,
			Credential: &syscall.Credential{Uid: cmd.account.UID, Gid: cmd.account.GID, Groups: cmd.account.Groups},
		},
	}
	fork := t.namespace.fork
	if e.Init {
		fork = t.namespace.forkInit
	}
	var status <-chan unix.WaitStatus
	p.child, status, err = t.children.start(func() (child int, err error) {
		child, p.PID, err = fork(cmd.path, e.Argv, attr)
		return child, err
	})
	files.closeChild()
	if err != nil {
		files.closeAgent()
		return nil, nil, cmd.explain(err)
	}
	t.add(p)
	return p, status, nil
}

// supervise is a process's life: it outlasts whichever streams follow it.
func (t *Table) supervise(p *process, status <-chan unix.WaitStatus) {
	var forwarding sync.WaitGroup
	for kind, f := range p.files.outputs {
		forwarding.Go(func() { forwardOutput(outputWriter{&p.output, kind}, f) })
	}
	var late atomic.Bool
	if p.Exec.Timeout > 0 {
		defer time.AfterFunc(p.Exec.Timeout, func() {
			late.Store(true)
			t.children.signal(p.child, unix.SIGKILL, true)
		}).Stop()
	}
	exit := t.diagnose(p, <-status)
	exit.TimedOut = late.Load() && exit.Signal == int(unix.SIGKILL)
	if p.Exec.Init {
		t.namespace.leave()
	}
	t.finish(p, exit)
	for _, f := range p.files.outputs {
		_ = f.SetReadDeadline(time.Now().Add(outputGrace)) // it may be closed already
	}
	forwarding.Wait()
	p.files.closeInput()
	close(p.drained)
}

func (t *Table) diagnose(p *process, status unix.WaitStatus) wire.Exit {
	exit := wire.Exit{Code: status.ExitStatus()}
	if status.Signaled() {
		exit.Signal = int(status.Signal())
		exit.Code = 128 + exit.Signal
	}
	if exit.Code == 0 {
		return exit
	}
	t.readKills()
	exit.OutOfMemory = t.describe(p).Exit.OOMKilled != ""
	var disk unix.Statfs_t
	if unix.Statfs("/", &disk) == nil {
		exit.DiskFull = int64(disk.Bavail)*disk.Bsize < 1<<20 || disk.Ffree == 0
	}
	return exit
}

// follow serves m's input until p has ended and its output is sent. It fails if
// m ends first.
func (t *Table) follow(m *wire.Messages, p *process) (wire.Record, error) {
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		serveInput(m, p.files, func(sig unix.Signal) { t.children.signal(p.child, sig, true) })
	}()
	select {
	case <-p.drained:
		exit := t.describe(p).Exit
		return &exit, nil
	case <-gone:
		return nil, io.ErrClosedPipe
	}
}

// serveInput handles the host's messages until it closes the stream.
func serveInput(m *wire.Messages, files *stdio, signal func(unix.Signal)) {
	queue := make(chan []byte, wire.StdinCredit+1)
	defer close(queue)
	if files.input != nil {
		go writeInput(m, files, queue)
	}
	for {
		kind, payload, err := m.Receive()
		var size wire.WindowSize
		switch {
		case err != nil:
			return
		case kind == wire.KindData && files.input != nil && len(payload) > 0:
			queue <- bytes.Clone(payload)
		case kind == wire.KindEnd && files.input != nil:
			queue <- nil
		case kind == wire.KindResize && wire.Decode(payload, &size) == nil:
			files.resize(size)
		case kind == wire.KindSignal && len(payload) == 1:
			signal(unix.Signal(payload[0]))
		}
	}
}

// writeInput feeds a command; nil is the end. Input that it does not want is dropped.
func writeInput(m *wire.Messages, files *stdio, queue <-chan []byte) {
	for data := range queue {
		if data == nil {
			files.endInput()
			continue
		}
		if _, err := files.input.Write(data); err == nil {
			_ = m.Send(wire.KindAck, nil)
		}
	}
}
