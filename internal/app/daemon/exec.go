package daemon

import (
	"context"
	"errors"
	"io"
	"net/http"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

func execute(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var request httpapi.Command
	c, err := converse(w, r, &request)
	if err != nil {
		return err
	}
	if len(request.Argv) == 0 {
		return c.end(nil, invalidf("the command has no argv"))
	}
	c.begin()
	return c.follow(request.Stdin, func(ctx context.Context, a sandbox.Attachment) (host.Exit, error) {
		command := newCommand(request)
		command.Stdin, command.Stdout, command.Stderr, command.Signals = a.Stdin, a.Stdout, a.Stderr, a.Signals
		if request.PID || request.Detach {
			command.Started = a.Started
		}
		if command.Terminal != nil {
			command.Terminal.Resize = a.Resize
		}
		return s.Exec(ctx, command)
	})
}

func newCommand(request httpapi.Command) host.Command {
	command := host.Command{
		Argv: request.Argv, Env: request.Env, User: request.User, Workdir: request.Workdir, MaxOutput: request.MaxOutput,
		Timeout: time.Duration(request.Timeout), Tag: request.Tag, ExistingWorkdir: request.ExistingWorkdir,
		Detach: request.Detach, OpenStdin: request.OpenStdin,
	}
	if request.Terminal != nil {
		command.Terminal = &host.Terminal{Size: host.WindowSize(*request.Terminal)}
	}
	return command
}

// follow calls run with a process's streams: inputs from the request, events to the response.
func (c *conversation) follow(stdin bool, run func(context.Context, sandbox.Attachment) (host.Exit, error)) error {
	reader, writer := io.Pipe()
	in := &inputs{stdin: writer, open: stdin, signals: make(chan syscall.Signal), resize: make(chan host.WindowSize, 1)}
	streams := sandbox.Attachment{
		Stdout:  eventWriter(func(p []byte) error { return c.send(httpapi.Event{Stdout: p}) }),
		Stderr:  eventWriter(func(p []byte) error { return c.send(httpapi.Event{Stderr: p}) }),
		Started: func(pid int) { _ = c.send(httpapi.Event{PID: pid}) }, // a failure ends ctx
		Signals: in.signals, Resize: in.resize,
	}
	if stdin {
		streams.Stdin = reader
	}
	c.listen(func() error { return in.feed(c.ctx, c.in) })
	exit, err := run(c.ctx, streams)
	c.cancel(nil)
	writer.CloseWithError(context.Canceled) // not the end of a detached process's input
	last := httpapi.Event{Exit: &exit}
	if err != nil {
		last.Exit = nil
		last.Error, _ = httpapi.NewError(err)
	}
	return c.end(last, err)
}

// inputs are the ways into a running command.
type inputs struct {
	stdin   *io.PipeWriter
	open    bool
	signals chan syscall.Signal
	resize  chan host.WindowSize // holds the latest, which nobody takes if there is no terminal
}

// feed passes inputs on until the request ends, which also ends stdin.
func (in *inputs) feed(ctx context.Context, from *messages) error {
	for {
		var input httpapi.Input
		if err := from.next(&input); errors.Is(err, io.EOF) {
			return in.stdin.Close()
		} else if err != nil {
			return err
		}
		if err := in.apply(ctx, input); err != nil {
			return err
		}
	}
}

func (in *inputs) apply(ctx context.Context, input httpapi.Input) error {
	if len(input.Data) > 0 {
		if !in.open {
			return invalidf(`data needs "stdin": true in the command, and must come before eof`)
		}
		if _, err := in.stdin.Write(input.Data); err != nil {
			return err
		}
	}
	if input.EOF {
		in.open = false
		in.stdin.Close()
	}
	if input.Signal != 0 {
		select {
		case in.signals <- syscall.Signal(input.Signal):
		case <-ctx.Done():
		}
	}
	if input.Resize != nil {
		select {
		case <-in.resize:
		default:
		}
		in.resize <- host.WindowSize(*input.Resize)
	}
	return nil
}

type eventWriter func([]byte) error

func (w eventWriter) Write(p []byte) (int, error) {
	if err := w(p); err != nil {
		return 0, err
	}
	return len(p), nil
}
