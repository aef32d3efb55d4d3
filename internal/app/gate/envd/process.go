package envd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/sandbox"
)

func (s *server) addProcessRoutes() {
	const prefix = "/process.Process/"
	keepalive := processMessage{processEvent{Keepalive: &empty{}}}
	streaming(s, prefix+"Start", keepalive, start)
	streaming(s, prefix+"Connect", keepalive, attach)
	unary(s, prefix+"List", listProcesses)
	unary(s, prefix+"Update", resize)
	unary(s, prefix+"SendInput", sendInput)
	unary(s, prefix+"CloseStdin", closeInput)
	unary(s, prefix+"SendSignal", sendSignal)
	s.addRPC(prefix+"StreamInput", connect.NewClientStreamHandler(prefix+"StreamInput", streamInput, rpcOptions))
}

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type terminal struct {
	Size struct {
		Cols uint16 `json:"cols"`
		Rows uint16 `json:"rows"`
	} `json:"size"`
}

func (t terminal) size() sandbox.WindowSize {
	return sandbox.WindowSize{Rows: int(t.Size.Rows), Cols: int(t.Size.Cols)}
}

type startRequest struct {
	Process processConfig `json:"process"`
	PTY     *terminal     `json:"pty"`
	Tag     string        `json:"tag"`
	Stdin   *bool         `json:"stdin"`
}

type processMessage struct {
	Event processEvent `json:"event"`
}

// processEvent has one of its fields.
type processEvent struct {
	Start     *selector `json:"start,omitempty"`
	Data      *output   `json:"data,omitempty"`
	End       *ending   `json:"end,omitempty"`
	Keepalive *empty    `json:"keepalive,omitempty"`
}

type output struct {
	Stdout []byte `json:"stdout,omitempty"`
	Stderr []byte `json:"stderr,omitempty"`
	PTY    []byte `json:"pty,omitempty"`
}

type ending struct {
	ExitCode int32  `json:"exitCode"`
	Exited   bool   `json:"exited"`
	Status   string `json:"status"`
	Error    string `json:"error,omitempty"`
}

// follower turns what a process does into events.
type follower struct {
	send     func(processMessage) error
	terminal bool
}

type writerFunc func([]byte) error

func (f writerFunc) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return len(p), f(p)
}

func (f follower) started(pid int) {
	_ = f.send(processMessage{processEvent{Start: &selector{PID: uint32(pid)}}}) // the next event fails too
}

func (f follower) stdout(p []byte) error {
	if f.terminal {
		return f.send(processMessage{processEvent{Data: &output{PTY: p}}})
	}
	return f.send(processMessage{processEvent{Data: &output{Stdout: p}}})
}

func (f follower) stderr(p []byte) error {
	return f.send(processMessage{processEvent{Data: &output{Stderr: p}}})
}

func (f follower) ended(exit sandbox.Exit, err error) error {
	if err != nil {
		return err
	} else if exit.TimedOut {
		return connect.NewError(connect.CodeDeadlineExceeded, errors.New("the command was killed at its timeout"))
	}
	end := &ending{ExitCode: int32(exit.Code), Exited: true, Status: fmt.Sprint("exit status ", exit.Code)}
	if exit.Signal != 0 {
		end = &ending{ExitCode: -1, Status: "signal: " + syscall.Signal(exit.Signal).String()}
	}
	if end.ExitCode != 0 {
		if end.Error = end.Status; exit.OutOfMemory {
			end.Error += " (the sandbox ran out of memory)"
		}
	}
	return f.send(processMessage{processEvent{End: end}})
}

// start leaves the process running when its caller goes, but not past the call's deadline.
func start(ctx context.Context, v *visit, in *startRequest, send func(processMessage) error) error {
	env, err := service.Environ(in.Process.Envs)
	if err != nil {
		return err
	}
	f := follower{send, in.PTY != nil}
	cmd := sandbox.Command{
		Argv: append([]string{in.Process.Cmd}, in.Process.Args...), Env: env, User: v.as.User, Tag: in.Tag,
		ExistingWorkdir: true, Detach: true, OpenStdin: f.terminal || in.Stdin == nil || *in.Stdin,
		Started: f.started, Stdout: writerFunc(f.stdout), Stderr: writerFunc(f.stderr),
	}
	if cmd.Workdir, err = workdir(ctx, v, in.Process.Cwd); err != nil {
		return err
	}
	if f.terminal {
		cmd.Terminal = &sandbox.Terminal{Size: in.PTY.size()}
	}
	if deadline, ok := ctx.Deadline(); ok {
		cmd.Timeout = max(time.Until(deadline), time.Millisecond)
	}
	exit, err := v.Guest.Exec(ctx, cmd)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) { // to an SDK, what is not found is a pid
		return invalidf("%v", api.Public(ctx, explain(err)))
	}
	return f.ended(exit, err)
}

// workdir is by default the template's, or else the user's home, which only the guest knows.
func workdir(ctx context.Context, v *visit, cwd string) (string, error) {
	if strings.HasPrefix(cwd, "/") || cwd == "" && v.HasWorkdir {
		return cwd, nil
	}
	dir, err := v.Guest.Stat(ctx, fromHome(cwd), v.as)
	switch {
	case !errors.Is(err, fs.ErrNotExist):
		return dir.Path, err
	case cwd == "":
		return "/", nil
	}
	return "", invalidf("the working directory %.200q does not exist", cwd)
}

// selector names a process by one of its fields.
type selector struct {
	PID uint32 `json:"pid,omitempty"`
	Tag string `json:"tag,omitempty"`
}

type selected struct {
	Process selector `json:"process"`
}

func running(ctx context.Context, v *visit) ([]sandbox.Process, error) {
	table, err := v.Guest.Processes(ctx)
	return slices.DeleteFunc(table, func(p sandbox.Process) bool { return p.Exit != nil }), err
}

func (s selector) find(ctx context.Context, v *visit) (sandbox.Process, error) {
	table, err := running(ctx, v)
	if err != nil {
		return sandbox.Process{}, err
	}
	for _, p := range table {
		if p.PID == int(s.PID) || s.PID == 0 && s.Tag != "" && p.Tag == s.Tag {
			return p, nil
		}
	}
	if s.PID == 0 {
		return sandbox.Process{}, api.Errorf(http.StatusNotFound, "no process has the tag %.100q", s.Tag)
	}
	return sandbox.Process{}, api.Errorf(http.StatusNotFound, "no process has the pid %d", s.PID)
}

func attach(ctx context.Context, v *visit, in *selected, send func(processMessage) error) error {
	p, err := in.Process.find(ctx, v)
	if err != nil {
		return err
	}
	f := follower{send, p.Terminal}
	return f.ended(v.Guest.Attach(ctx, p.PID, sandbox.Attachment{Started: f.started, Stdout: writerFunc(f.stdout), Stderr: writerFunc(f.stderr)}))
}

type processInfo struct {
	selector
	Config processConfig `json:"config"`
}

func listProcesses(ctx context.Context, v *visit, _ *empty) (map[string][]processInfo, error) {
	table, err := running(ctx, v)
	all := []processInfo{}
	for _, p := range table {
		if len(p.Argv) == 0 || p.Start {
			continue
		}
		config := processConfig{Cmd: p.Argv[0], Args: p.Argv[1:], Cwd: p.Workdir, Envs: map[string]string{}}
		for _, pair := range p.Env {
			name, value, _ := strings.Cut(pair, "=")
			config.Envs[name] = value
		}
		all = append(all, processInfo{selector{uint32(p.PID), p.Tag}, config})
	}
	return map[string][]processInfo{"processes": all}, err
}
