package agent

import (
	"bytes"
	"errors"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// outputGrace is how long output is still read once a command has ended. What
// it leaves running may hold its pipes open for ever.
const outputGrace = 250 * time.Millisecond

func (a *agent) exec(c *call) (wire.Record, error) {
	var e wire.Exec
	if err := wire.Decode(c.args, &e); err != nil {
		return nil, err
	}
	cmd, err := resolveCommand(&e)
	if err != nil {
		return nil, err
	}
	files, err := openStdio(&e, cmd.account)
	if err != nil {
		return nil, err
	}
	pid, ended, err := a.children.start(cmd.path, e.Argv, &syscall.ProcAttr{
		Dir: cmd.dir, Env: cmd.env, Files: files.child[:],
		Sys: &syscall.SysProcAttr{
			Setsid: true, Setctty: e.Terminal,
			Credential: &syscall.Credential{Uid: cmd.account.UID, Gid: cmd.account.GID, Groups: cmd.account.Groups},
		},
	})
	files.closeChild()
	if err != nil {
		files.closeAgent()
		return nil, cmd.explain(err)
	}

	if e.KeepRunning {
		_ = c.Send(wire.KindStarted, nil) // the program runs whether or not the host hears
	}
	var output sync.WaitGroup
	for kind, f := range files.outputs {
		output.Go(func() { forwardOutput(c.Writer(kind), f) })
	}
	go func() {
		serveInput(c, files, func(sig unix.Signal) { a.children.signalGroup(pid, sig) })
		if !e.KeepRunning {
			a.children.signalGroup(pid, unix.SIGKILL)
		}
	}()

	status := <-ended
	for _, f := range files.outputs {
		_ = f.SetReadDeadline(time.Now().Add(outputGrace)) // it may be closed already
	}
	output.Wait()
	files.closeInput()
	return diagnose(status), nil
}

// forwardOutput sends what f yields until its end or its read deadline. Writers
// that remain after that are read and ignored, so that none blocks or dies.
func forwardOutput(w io.Writer, f *os.File) {
	buf := buffers.Get().(*[wire.Chunk]byte)
	defer buffers.Put(buf)
	for {
		n, err := f.Read(buf[:])
		_, _ = w.Write(buf[:n]) // the host may have stopped listening
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if err != nil {
			_ = f.Close()
			return
		}
	}
	// A slow host may have left the command's own last output in the pipe.
	_ = f.SetReadDeadline(time.Time{})
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			const largestPipe = 1 << 20
			for total := 0; total < largestPipe; {
				n, _ := unix.Read(int(fd), buf[:])
				if n <= 0 {
					return
				}
				_, _ = w.Write(buf[:n])
				total += n
			}
		})
	}
	go func() {
		defer f.Close()
		_, _ = io.Copy(io.Discard, f)
	}()
}

// Reused buffers keep a command from dirtying pages that clones would share.
var buffers = sync.Pool{New: func() any { return new([wire.Chunk]byte) }}

// serveInput handles the host's messages until it closes the stream.
func serveInput(c *call, files *stdio, signal func(unix.Signal)) {
	queue := make(chan []byte, wire.StdinCredit+1)
	defer close(queue)
	if files.input != nil {
		go writeInput(c, files, queue)
	}
	for {
		kind, payload, err := c.Receive()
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
func writeInput(c *call, files *stdio, queue <-chan []byte) {
	defer files.closeInput()
	for data := range queue {
		if data == nil {
			files.endInput()
			continue
		}
		if _, err := files.input.Write(data); err == nil {
			_ = c.Send(wire.KindAck, nil)
		}
	}
}

// oomKills is the kernel's count when a command last failed.
var oomKills atomic.Int64

func diagnose(status unix.WaitStatus) *wire.Exit {
	exit := &wire.Exit{Code: status.ExitStatus()}
	if status.Signaled() {
		exit.Code = 128 + int(status.Signal())
	}
	if exit.Code == 0 {
		return exit
	}
	counters, _ := os.ReadFile("/proc/vmstat") // without it, memory is not blamed
	_, rest, _ := strings.Cut(string(counters), "\noom_kill ")
	count, _, _ := strings.Cut(rest, "\n")
	if kills, err := strconv.ParseInt(count, 10, 64); err == nil {
		exit.OutOfMemory = oomKills.Swap(kills) < kills
	}
	var disk unix.Statfs_t
	if unix.Statfs("/", &disk) == nil {
		exit.DiskFull = int64(disk.Bavail)*disk.Bsize < 1<<20 || disk.Ffree == 0
	}
	return exit
}
