package client

import (
	"context"
	"fmt"
	"math"
	"net/http"

	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// maxInput keeps one request well under the daemon's limit.
const maxInput = 1 << 20

// Spawn starts cmd detached, and returns its pid in the guest at once.
func (s *Sandbox) Spawn(ctx context.Context, cmd sandbox.Command) (pid int, err error) {
	if err := cmd.CheckSpawn(); err != nil {
		return 0, err
	}
	var spawned httpapi.Spawned
	err = s.client.call(ctx, http.MethodPost, s.at("/processes"), newCommand(cmd), &spawned)
	return spawned.PID, err
}

// Processes lists the commands that run, and the detached ones that ended lately, oldest first.
func (s *Sandbox) Processes(ctx context.Context) (all []sandbox.Process, err error) {
	err = s.client.call(ctx, http.MethodGet, s.at("/processes"), nil, &all)
	return all, err
}

// Attach follows a process to its end. If ctx ends first, the process runs on.
func (s *Sandbox) Attach(ctx context.Context, pid int, a sandbox.Attachment) (sandbox.Exit, error) {
	request := httpapi.Attach{Replay: a.Replay, NoFollow: a.NoFollow, Stdin: a.Stdin != nil, MaxOutput: a.MaxOutput}
	return s.follow(ctx, fmt.Sprintf("/processes/%d/attach", pid), request, a)
}

// Control resizes, feeds or signals a running process.
func (s *Sandbox) Control(ctx context.Context, pid int, c sandbox.Control) error {
	if c.Signal < 0 || c.Signal > math.MaxUint8 {
		return fmt.Errorf("%w: there is no signal %d", sandbox.ErrInvalidOption, int(c.Signal))
	}
	for {
		n := min(len(c.Input), maxInput)
		request, last := httpapi.Control{Input: httpapi.Input{Data: c.Input[:n]}}, n == len(c.Input)
		if c.Resize != (sandbox.WindowSize{}) {
			request.Resize = (*httpapi.WindowSize)(&c.Resize)
		}
		if last {
			request.EOF, request.Signal, request.Group = c.EndInput, uint8(c.Signal), c.Group
		}
		if err := s.client.call(ctx, http.MethodPost, s.at(fmt.Sprint("/processes/", pid)), request, nil); err != nil || last {
			return err
		}
		c.Input = c.Input[n:]
	}
}

// Usage returns the guest's own account of its CPUs, memory and disk.
func (s *Sandbox) Usage(ctx context.Context) (usage sandbox.Usage, err error) {
	err = s.client.call(ctx, http.MethodGet, s.at("/usage"), nil, &usage)
	return usage, err
}
