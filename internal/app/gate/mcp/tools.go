package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	defaultSeconds, maxSeconds = 60, 3600
	// grace is how long after a command's time-out the host waits for the guest to say so.
	grace = 30 * time.Second
	// viaBash runs its first argument, in bash if the image has it.
	viaBash = `[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0"`
)

func (s *server) addTools() {
	reads := &sdk.ToolAnnotations{ReadOnlyHint: true}
	addTool(s, &sdk.Tool{Name: "run_command", Description: "Run a shell command, and return its output and exit code. The middle of long output is cut."}, (*session).run)
	addTool(s, &sdk.Tool{Name: "read_file", Description: "Read up to 64 KiB of a file.", Annotations: reads}, (*session).read)
	addTool(s, &sdk.Tool{Name: "write_file", Description: "Write a file, and make its directories."}, (*session).write)
	addTool(s, &sdk.Tool{Name: "list_files", Description: "List a directory.", Annotations: reads}, (*session).list)
	addTool(s, &sdk.Tool{Name: "expose_port", Description: "Get a URL by which the user reaches a server in the sandbox."}, (*session).expose)
	addTool(s, &sdk.Tool{Name: "snapshot", Description: "Save the sandbox's memory, processes and files, for create_sandbox. The sandbox goes on."}, (*session).snapshot)
	addTool(s, &sdk.Tool{Name: "fork", Description: "Clone the sandbox as it is now, with its processes and files, to try several things at once."}, (*session).fork)
	addTool(s, &sdk.Tool{Name: "create_sandbox", Description: "Start another sandbox: a new one, or one from a snapshot."}, (*session).start)
	addTool(s, &sdk.Tool{Name: "stop_sandbox", Description: "End a sandbox, and lose its files."}, (*session).stop)
}

func invalidf(format string, args ...any) error {
	return errkind.Mark(fmt.Errorf(format, args...), errkind.ErrInvalid)
}

// fromGuest lets a client read what its guest says of a command or a path.
func fromGuest(err error) error {
	if _, ok := errors.AsType[*wire.Failure](err); ok {
		return invalidf("%v", err)
	}
	return err
}

// Target is in every call that is for one sandbox.
type Target struct {
	Sandbox string `json:"sandbox,omitempty" jsonschema:"an id from fork or create_sandbox; the default is the session's own sandbox"`
}

type runInput struct {
	Target
	Command    string            `json:"command"`
	Workdir    string            `json:"workdir,omitempty"`
	User       string            `json:"user,omitempty"`
	Env        map[string]string `json:"env,omitempty"`
	Stdin      string            `json:"stdin,omitempty"`
	Seconds    int               `json:"timeout_seconds,omitempty" jsonschema:"when it is killed; the default is 60, and the most 3600"`
	Background bool              `json:"background,omitempty" jsonschema:"return its pid at once and leave it running, as for a server; send its output to a file"`
}

type runOutput struct {
	Stdout   string `json:"stdout"`
	Stderr   string `json:"stderr"`
	ExitCode *int   `json:"exit_code,omitempty"`
	PID      int    `json:"pid,omitempty"`
	Note     string `json:"note,omitempty"`
}

func (s *session) run(ctx context.Context, in runInput) (out runOutput, _ error) {
	if in.Seconds < 0 || in.Seconds > maxSeconds {
		return out, invalidf("timeout_seconds is at most %d: run longer commands in the background", maxSeconds)
	} else if in.Background && in.Stdin != "" {
		return out, invalidf("a command in the background takes no stdin: write a file, and redirect it")
	}
	box, err := s.sandbox(ctx, in.Sandbox)
	if err != nil {
		return out, err
	}
	timeout := time.Duration(cmp.Or(in.Seconds, defaultSeconds)) * time.Second
	ctx, cancel := context.WithTimeoutCause(ctx, timeout+grace, invalidf("the sandbox did not answer"))
	defer cancel()
	var stdout, stderr output
	command := sandbox.Command{Argv: []string{"/bin/sh", "-c", viaBash, in.Command}, User: in.User, Workdir: in.Workdir, Timeout: timeout, Stdout: &stdout, Stderr: &stderr}
	if command.Env, err = service.Environ(in.Env); err != nil {
		return out, err
	}
	if in.Background {
		command.Detach, command.Timeout = true, time.Duration(in.Seconds)*time.Second
		command.Started = func(pid int) { out.PID = pid; cancel() }
	} else if in.Stdin != "" {
		command.Stdin = strings.NewReader(in.Stdin)
	}
	exit, err := box.Guest.Exec(ctx, command)
	switch {
	case out.PID != 0:
		return out, nil
	case exit.TimedOut:
		out.Note = fmt.Sprintf("it was killed after %v", timeout)
	case exit.OutOfMemory:
		out.Note = "the sandbox ran out of memory"
	case exit.DiskFull:
		out.Note = "the sandbox's disk is full"
	}
	out.Stdout, out.Stderr, out.ExitCode = stdout.String(), stderr.String(), &exit.Code
	return out, fromGuest(err)
}

type exposeInput struct {
	Target
	Port int `json:"port"`
}

func (s *session) expose(ctx context.Context, in exposeInput) (Exposed, error) {
	if in.Port < 1 || in.Port > 65535 {
		return Exposed{}, invalidf("a port is between 1 and 65535")
	}
	box, err := s.sandbox(ctx, in.Sandbox)
	if err != nil {
		return Exposed{}, err
	}
	return s.Expose(ctx, box, in.Port)
}

type snapshotInput struct {
	Target
	Name string `json:"name,omitempty" jsonschema:"a name that serves as its id"`
}

type saved struct {
	Snapshot string `json:"snapshot"`
}

func (s *session) snapshot(ctx context.Context, in snapshotInput) (saved, error) {
	box, err := s.sandbox(ctx, in.Sandbox)
	if err != nil {
		return saved{}, err
	}
	template, err := s.Service.Snapshot(ctx, s.tenant(), box.ID, in.Name)
	return saved{template.ID}, err
}

type forkInput struct {
	Target
	Count int `json:"count,omitempty" jsonschema:"the default is 1"`
}

type started struct {
	Sandboxes []string `json:"sandboxes"`
}

func (s *session) fork(ctx context.Context, in forkInput) (out started, _ error) {
	box, err := s.sandbox(ctx, in.Sandbox)
	if err == nil {
		out.Sandboxes, err = s.adopt(func() ([]service.Sandbox, error) {
			return s.Service.Fork(ctx, s.tenant(), box.ID, cmp.Or(in.Count, 1), lifetime)
		})
	}
	return out, err
}

type startInput struct {
	Snapshot string `json:"snapshot,omitempty" jsonschema:"the id or name of a snapshot"`
}

// start takes none of the operator's templates but the session's: on stdio those are all of a user's own.
func (s *session) start(ctx context.Context, in startInput) (out started, err error) {
	if template, err := s.Service.Resolve(s.tenant(), in.Snapshot); in.Snapshot != "" && (err != nil || template.Tenant == "") {
		return out, invalidf("there is no snapshot %.100q", in.Snapshot)
	}
	out.Sandboxes, err = s.adopt(func() ([]service.Sandbox, error) { return s.create(ctx, cmp.Or(in.Snapshot, s.template)) })
	return out, err
}

func (s *session) stop(ctx context.Context, in Target) (struct{}, error) {
	id, err := s.choose(in.Sandbox)
	if id != "" {
		if err = s.Service.Kill(ctx, s.tenant(), id); err == nil {
			s.forget(id)
		}
	}
	return struct{}{}, err
}
