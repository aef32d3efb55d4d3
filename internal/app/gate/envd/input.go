package envd

import (
	"context"
	"fmt"
	"slices"
	"syscall"

	"connectrpc.com/connect"

	"github.com/sbxkit/sbxkit/sandbox"
)

func (s selector) control(ctx context.Context, v *visit, c sandbox.Control) (empty, error) {
	pid := int(s.PID)
	if pid == 0 {
		p, err := s.find(ctx, v)
		if err != nil {
			return empty{}, err
		}
		pid = p.PID
	}
	return empty{}, v.Guest.Control(ctx, pid, c)
}

type resizeRequest struct {
	selected
	PTY terminal `json:"pty"`
}

func resize(ctx context.Context, v *visit, in *resizeRequest) (empty, error) {
	return in.Process.control(ctx, v, sandbox.Control{Resize: in.PTY.size()})
}

type inputRequest struct {
	selected
	Input struct {
		Stdin []byte `json:"stdin"`
		PTY   []byte `json:"pty"`
	} `json:"input"`
}

func sendInput(ctx context.Context, v *visit, in *inputRequest) (empty, error) {
	return in.Process.control(ctx, v, sandbox.Control{Input: slices.Concat(in.Input.Stdin, in.Input.PTY)})
}

// inputEvent names the process, or feeds it, or with neither keeps the stream alive.
type inputEvent struct {
	Start *selected     `json:"start"`
	Data  *inputRequest `json:"data"`
}

func streamInput(ctx context.Context, stream *connect.ClientStream[inputEvent]) (*connect.Response[empty], error) {
	var to selected
	for stream.Receive() {
		if event := stream.Msg(); event.Start != nil {
			to = *event.Start
		} else if event.Data != nil {
			event.Data.selected = to
			if _, err := sendInput(ctx, visitOf(ctx), event.Data); err != nil {
				return nil, rpcError(ctx, err)
			}
		}
	}
	return connect.NewResponse(&empty{}), stream.Err()
}

func closeInput(ctx context.Context, v *visit, in *selected) (empty, error) {
	return in.Process.control(ctx, v, sandbox.Control{EndInput: true})
}

type signalRequest struct {
	selected
	// Signal is a name or a number, as any enumeration in protobuf's JSON.
	Signal any `json:"signal"`
}

func sendSignal(ctx context.Context, v *visit, in *signalRequest) (empty, error) {
	switch name := fmt.Sprint(in.Signal); name {
	case "SIGNAL_SIGKILL", "9":
		return in.Process.control(ctx, v, sandbox.Control{Signal: syscall.SIGKILL})
	case "SIGNAL_SIGTERM", "15":
		return in.Process.control(ctx, v, sandbox.Control{Signal: syscall.SIGTERM})
	default:
		return empty{}, invalidf("the signal %.40q is not known: send SIGNAL_SIGTERM or SIGNAL_SIGKILL", name)
	}
}
