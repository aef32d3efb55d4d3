package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// Command is a program to run in the guest.
type Command struct {
	Argv []string
	// Env holds KEY=VALUE; of two values for a key the later holds. PATH, HOME
	// and HOSTNAME have defaults.
	Env       []string
	User, Dir string
	// A nil Stdin is empty, and nil outputs are discarded. Exec does not wait
	// for a Read of Stdin that is blocked when the program ends.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Terminal runs the program on a PTY, whose output all goes to Stdout.
	Terminal *Terminal
	// Signals are sent to the program's process group.
	Signals <-chan syscall.Signal
	// MaxOutput, if not zero, ends a program that writes more bytes than this.
	MaxOutput int64
	// Started, if set, is called once the program is running. An agent without the
	// capability "exec.detach" gives no pid.
	Started func(pid int)

	// Detach lets the program outlive Exec, and a snapshot. Otherwise it is killed
	// if Exec returns early.
	Detach bool
	// OpenStdin gives the program an input, though Stdin is nil.
	OpenStdin bool
	// These are as in wire.Exec.
	Timeout                    time.Duration
	Tag                        string
	ExistingDir, Service, Init bool
}

// Streams connect a caller to a process, as the same fields of a Command do.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Signals        <-chan syscall.Signal
	Resize         <-chan WindowSize
	MaxOutput      int64
	Started        func(pid int)
}

// Terminal describes a PTY.
type Terminal struct {
	Size   WindowSize
	Resize <-chan WindowSize
}

// WindowSize is a terminal's size in characters.
type WindowSize = struct{ Rows, Cols int }

// Exit is how a program ended.
type Exit wire.Exit

// Shortage says what a program that failed ran out of, in a guest with this much
// memory and disk. It is nil if there was enough of both.
func (e Exit) Shortage(memory, disk int64) error {
	switch {
	case e.OutOfMemory:
		return fmt.Errorf("it ran out of memory (exit status %d): raise the recipe's memory, now %s", e.Code, units.FormatSize(memory))
	case e.DiskFull:
		return fmt.Errorf("it ran out of disk space (exit status %d): raise the recipe's disk, now %s", e.Code, units.FormatSize(disk))
	}
	return nil
}

// ErrOutputLimit means that a program passed its MaxOutput and was killed.
var ErrOutputLimit = errkind.ErrOutputLimit

// Exec runs cmd to its end. A status other than zero is no error. If the program
// was not found the error is fs.ErrNotExist.
func (c *Client) Exec(ctx context.Context, cmd Command) (Exit, error) {
	request := wire.Exec{
		Argv: cmd.Argv, Env: cmd.Env, User: cmd.User, Dir: cmd.Dir,
		Stdin: cmd.Stdin != nil || cmd.OpenStdin, KeepRunning: cmd.Detach, Detach: cmd.Detach, Announce: cmd.Started != nil && !cmd.Detach,
		Timeout: cmd.Timeout, Tag: cmd.Tag, ExistingDir: cmd.ExistingDir, Service: cmd.Service, Init: cmd.Init,
	}
	streams := Streams{Stdin: cmd.Stdin, Stdout: cmd.Stdout, Stderr: cmd.Stderr, Signals: cmd.Signals, MaxOutput: cmd.MaxOutput, Started: cmd.Started}
	if cmd.Terminal != nil {
		request.Terminal, request.Size, streams.Resize = true, cmd.Terminal.Size, cmd.Terminal.Resize
	}
	return c.converse(ctx, wire.OpExec, &request, streams)
}

// converse carries a process's streams until it ends.
func (c *Client) converse(ctx context.Context, op wire.Op, request wire.Record, cmd Streams) (Exit, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var exit Exit
	err := c.withStream(ctx, op, request, func(m *wire.Messages) error {
		unacknowledged := make(chan struct{}, wire.StdinCredit)
		if cmd.Stdin != nil {
			go func() {
				if err := sendInput(ctx, m, cmd.Stdin, unacknowledged); err != nil {
					cancel(fmt.Errorf("reading the command's input: %w", err))
				}
			}()
		}
		go sendEvents(ctx, m, cmd.Signals, cmd.Resize)
		return receiveOutput(m, &cmd, unacknowledged, &exit)
	})
	return exit, err
}

// sendInput returns only stdin's own errors: the stream's reader sees the others.
func sendInput(ctx context.Context, m *wire.Messages, stdin io.Reader, unacknowledged chan<- struct{}) error {
	buf := make([]byte, wire.Chunk)
	for {
		n, err := stdin.Read(buf)
		if n > 0 {
			select {
			case unacknowledged <- struct{}{}:
				_ = m.Send(wire.KindData, buf[:n])
			case <-ctx.Done():
				return nil
			}
		}
		if errors.Is(err, io.EOF) {
			_ = m.Send(wire.KindEnd, nil)
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func sendEvents(ctx context.Context, m *wire.Messages, signals <-chan syscall.Signal, resize <-chan WindowSize) {
	for {
		select {
		case sig, ok := <-signals:
			if !ok {
				signals = nil
				continue
			}
			_ = m.Send(wire.KindSignal, []byte{byte(sig)})
		case size, ok := <-resize:
			if !ok {
				resize = nil
				continue
			}
			_ = m.Send(wire.KindResize, wire.Encode((*wire.WindowSize)(&size)))
		case <-ctx.Done():
			return
		}
	}
}

func receiveOutput(m *wire.Messages, cmd *Streams, unacknowledged <-chan struct{}, exit *Exit) error {
	outputs := map[wire.Kind]io.Writer{wire.KindData: cmd.Stdout, wire.KindStderr: cmd.Stderr}
	var total int64
	for {
		kind, payload, err := m.Receive()
		if err != nil {
			return err
		}
		switch kind {
		case wire.KindData, wire.KindStderr:
			total += int64(len(payload))
			var excess int64
			if cmd.MaxOutput > 0 {
				excess = max(0, total-cmd.MaxOutput)
			}
			if w := outputs[kind]; w != nil {
				if _, err := w.Write(payload[:int64(len(payload))-excess]); err != nil {
					return fmt.Errorf("writing the command's output: %w", err)
				}
			}
			if excess > 0 {
				return fmt.Errorf("%w of %d bytes", ErrOutputLimit, cmd.MaxOutput)
			}
		case wire.KindStarted:
			var started wire.Started
			if err := wire.Decode(payload, &started); err != nil {
				return err
			}
			if cmd.Started != nil {
				cmd.Started(started.PID)
				cmd.Started = nil
			}
		case wire.KindAck:
			select {
			case <-unacknowledged:
			default:
			}
		case wire.KindDone:
			if err := wire.Decode(payload, (*wire.Exit)(exit)); err != nil {
				return err
			}
			exit.OOMKilled = printable.Text(exit.OOMKilled)
			if exit.Code < 0 || exit.Code > 255 {
				return fmt.Errorf("%w: exit status %d", wire.ErrProtocol, exit.Code)
			}
			return nil
		default:
			return wire.Unexpected(kind)
		}
	}
}
