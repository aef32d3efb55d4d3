package daemon

import (
	"cmp"
	"context"
	"net/http"
	"strconv"
	"syscall"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// result answers with a value, unless there was an error.
func result[T any](w http.ResponseWriter, status int) func(T, error) error {
	return func(value T, err error) error {
		if err != nil {
			return err
		}
		return respond(w, status, value)
	}
}

func listProcesses(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	return result[[]sandbox.Process](w, http.StatusOK)(s.Processes(r.Context()))
}

func usage(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	return result[sandbox.Usage](w, http.StatusOK)(s.Usage(r.Context()))
}

func spawn(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var request httpapi.Command
	if err := decode(r, &request); err != nil {
		return err
	}
	command := newCommand(request)
	command.OpenStdin = request.OpenStdin || request.Stdin
	pid, err := s.Spawn(r.Context(), command)
	return result[httpapi.Spawned](w, http.StatusCreated)(httpapi.Spawned{PID: pid}, err)
}

func pathPID(r *http.Request) (int, error) {
	pid, err := strconv.Atoi(r.PathValue("pid"))
	if err != nil {
		return 0, invalidf("%.40q is not a pid", r.PathValue("pid"))
	}
	return pid, nil
}

func attach(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	pid, err := pathPID(r)
	if err != nil {
		return err
	}
	var request httpapi.Attach
	c, err := converse(w, r, &request)
	if err != nil {
		return err
	}
	return c.follow(request.Stdin, func(ctx context.Context, a sandbox.Attachment) (host.Exit, error) {
		a.Replay, a.NoFollow, a.MaxOutput = request.Replay, request.NoFollow, request.MaxOutput
		return s.Attach(ctx, pid, a)
	})
}

func controlProcess(w http.ResponseWriter, r *http.Request, s *host.Sandbox) error {
	var request httpapi.Control
	pid, err := pathPID(r)
	if err = cmp.Or(err, decode(r, &request)); err != nil {
		return err
	}
	c := sandbox.Control{Input: request.Data, EndInput: request.EOF, Signal: syscall.Signal(request.Signal), Group: request.Group}
	if request.Resize != nil {
		c.Resize = host.WindowSize(*request.Resize)
	}
	return done(w, s.Control(r.Context(), pid, c))
}
