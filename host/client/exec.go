package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Exec runs cmd to its end; a status other than zero is no error. If ctx ends
// first, or the daemon does, the program's process group is killed, unless it is
// detached. Signals wait behind input that the program has not read.
func (s *Sandbox) Exec(ctx context.Context, cmd sandbox.Command) (sandbox.Exit, error) {
	streams := sandbox.Attachment{Stdin: cmd.Stdin, Stdout: cmd.Stdout, Stderr: cmd.Stderr, Signals: cmd.Signals, Started: cmd.Started}
	if cmd.Terminal != nil {
		streams.Resize = cmd.Terminal.Resize
	}
	return s.follow(ctx, "/exec", newCommand(cmd), streams)
}

func newCommand(cmd sandbox.Command) httpapi.Command {
	command := httpapi.Command{
		Argv: cmd.Argv, Env: cmd.Env, User: cmd.User, Workdir: cmd.Workdir, Stdin: cmd.Stdin != nil, MaxOutput: cmd.MaxOutput,
		Timeout: httpapi.Duration(cmd.Timeout), Tag: cmd.Tag, ExistingWorkdir: cmd.ExistingWorkdir,
		Detach: cmd.Detach, OpenStdin: cmd.OpenStdin, PID: cmd.Started != nil,
	}
	if cmd.Terminal != nil {
		command.Terminal = (*httpapi.WindowSize)(&cmd.Terminal.Size)
	}
	return command
}

// follow sends request to a route, and carries a process's streams until it ends.
func (s *Sandbox) follow(ctx context.Context, route string, request any, cmd sandbox.Attachment) (sandbox.Exit, error) {
	first, err := json.Marshal(request)
	if err != nil {
		return sandbox.Exit{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	body := io.Reader(bytes.NewReader(first))
	if cmd.Stdin != nil || cmd.Signals != nil || cmd.Resize != nil {
		inputs, w := io.Pipe()
		context.AfterFunc(ctx, func() { inputs.Close() })
		body = struct {
			io.Reader
			io.Closer
		}{io.MultiReader(body, inputs), inputs}
		go sendControls(ctx, w, cmd.Signals, cmd.Resize)
		go func() {
			if err := sendStdin(w, cmd.Stdin); err != nil {
				cancel(fmt.Errorf("reading the command's input: %w", err))
			}
		}()
	}
	events, err := s.client.open(ctx, http.MethodPost, s.at(route), body)
	if err != nil {
		return sandbox.Exit{}, err
	}
	defer events.Close()
	return s.receive(ctx, json.NewDecoder(events), cmd)
}

// send reports whether the request is still open. The pipe keeps writes whole.
func send(w io.Writer, input httpapi.Input) bool { return json.NewEncoder(w).Encode(input) == nil }

// sendStdin returns only stdin's own errors.
func sendStdin(w io.Writer, stdin io.Reader) error {
	if stdin == nil {
		return nil
	}
	buf := make([]byte, 48<<10)
	for {
		n, err := stdin.Read(buf)
		ended := errors.Is(err, io.EOF)
		if err != nil && !ended {
			return err
		}
		if !send(w, httpapi.Input{Data: buf[:n], EOF: ended}) || ended {
			return nil
		}
	}
}

func sendControls(ctx context.Context, w io.Writer, signals <-chan syscall.Signal, resize <-chan sandbox.WindowSize) {
	for open := true; open; {
		select {
		case <-ctx.Done():
			return
		case signal, ok := <-signals:
			if !ok {
				signals = nil
			}
			open = send(w, httpapi.Input{Signal: uint8(signal)})
		case size, ok := <-resize:
			if !ok {
				resize = nil
				continue
			}
			open = send(w, httpapi.Input{Resize: (*httpapi.WindowSize)(&size)})
		}
	}
}

func (s *Sandbox) receive(ctx context.Context, events *json.Decoder, cmd sandbox.Attachment) (sandbox.Exit, error) {
	for {
		var event httpapi.Event
		if err := events.Decode(&event); err != nil {
			return sandbox.Exit{}, s.client.lost(ctx, err)
		}
		switch err := errors.Join(deliver(cmd.Stdout, event.Stdout), deliver(cmd.Stderr, event.Stderr)); {
		case err != nil:
			return sandbox.Exit{}, fmt.Errorf("writing the command's output: %w", err)
		case event.Error != nil:
			return sandbox.Exit{}, event.Error
		case event.PID != 0 && cmd.Started != nil:
			cmd.Started(event.PID)
		case event.Exit != nil:
			return *event.Exit, nil
		}
	}
}

func deliver(w io.Writer, data []byte) (err error) {
	if w != nil && len(data) > 0 {
		_, err = w.Write(data)
	}
	return err
}
