package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
)

// heartbeat is how often an exec writes to its client. While a program does not
// read its input, only a failed write shows that the client has gone.
const heartbeat = 5 * time.Second

// execute streams both ways at once: inputs in the request, events in the response.
func execute(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	control := http.NewResponseController(w)
	if err := control.EnableFullDuplex(); err != nil {
		return err
	}
	w.Header().Set("Connection", "close") // the request may never be read to its end
	var request httpapi.Command
	in := newMessages(r.Body)
	if err := in.first(&request); err != nil {
		return err
	}
	if len(request.Argv) == 0 {
		return invalidf("the command has no argv")
	}
	w.Header().Set("Content-Type", "application/x-ndjson")
	_ = control.Flush() // the first event meets the same fault

	ctx, cancel := context.WithCancelCause(r.Context())
	out := &events{encoder: json.NewEncoder(w), control: control, failed: cancel}
	command, inputs := newCommand(request)
	command.Stdout = eventWriter(func(p []byte) error { return out.send(httpapi.Event{Stdout: p}) })
	command.Stderr = eventWriter(func(p []byte) error { return out.send(httpapi.Event{Stderr: p}) })
	var helpers sync.WaitGroup
	helpers.Go(func() { out.beat(ctx) })
	helpers.Go(func() {
		if err := inputs.feed(ctx, in); err != nil {
			cancel(err)
		}
	})
	exit, err := s.Exec(ctx, command)

	cancel(nil)
	inputs.stdin.Close()
	_ = control.SetReadDeadline(time.Now()) // only a closed connection refuses, which ends feed too
	helpers.Wait()
	last := httpapi.Event{Exit: &exit}
	if err != nil {
		last.Exit = nil
		last.Error, _ = httpapi.NewError(err)
	}
	_ = out.send(last) // there is no other way to tell the client
	return nil
}

// inputs are the ways into a running command.
type inputs struct {
	stdin   *io.PipeWriter
	open    bool
	signals chan syscall.Signal
	resize  chan host.WindowSize // nil without a terminal
}

func newCommand(request httpapi.Command) (host.Command, *inputs) {
	reader, writer := io.Pipe()
	in := &inputs{stdin: writer, open: request.Stdin, signals: make(chan syscall.Signal)}
	command := host.Command{
		Argv: request.Argv, Env: request.Env, User: request.User, Workdir: request.Workdir,
		MaxOutput: request.MaxOutput, Signals: in.signals,
	}
	if request.Stdin {
		command.Stdin = reader
	}
	if request.Terminal != nil {
		in.resize = make(chan host.WindowSize)
		command.Terminal = &host.Terminal{Size: host.WindowSize(*request.Terminal), Resize: in.resize}
	}
	return command, in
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
		offer(ctx, in.signals, syscall.Signal(input.Signal))
	}
	if input.Resize != nil && in.resize != nil {
		offer(ctx, in.resize, host.WindowSize(*input.Resize))
	}
	return nil
}

func offer[T any](ctx context.Context, to chan<- T, value T) {
	select {
	case to <- value:
	case <-ctx.Done():
	}
}

// events writes each line of the response as it happens.
type events struct {
	mu      sync.Mutex
	encoder *json.Encoder
	control *http.ResponseController
	failed  func(error)
}

func (e *events) send(event httpapi.Event) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := errors.Join(e.encoder.Encode(event), e.control.Flush())
	if err != nil {
		e.failed(err)
	}
	return err
}

func (e *events) beat(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(heartbeat):
			_ = e.send(httpapi.Event{}) // a failure ends ctx
		}
	}
}

type eventWriter func([]byte) error

func (w eventWriter) Write(p []byte) (int, error) {
	if err := w(p); err != nil {
		return 0, err
	}
	return len(p), nil
}
