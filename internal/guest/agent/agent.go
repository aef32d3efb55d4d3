// Package agent is the guest's PID 1. It mounts an unmodified image, reaps
// orphans, and serves the host's requests.
//
// It must stay a static binary under cgo, so it imports neither net nor os/user.
package agent

import (
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/account"
	"github.com/sbxkit/sbxkit/internal/guest/agent/files"
	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

type agent struct {
	table    *proc.Table
	identity identity
	mounts   mounts
	network  network
	hold     hold
	secrets  secrets
	// kernelReady says that prepareKernel has run.
	kernelReady bool
}

// Run serves the host until the guest stops. It returns only on failure.
func Run() error {
	a := &agent{table: proc.NewTable()}
	if err := startKernel(); err != nil {
		return err
	}
	return acceptChannels(func(channel io.ReadWriteCloser) {
		if a.hold.resumeOn(channel) {
			return
		}
		session := wire.NewSession(channel)
		// The end of a channel is no fault: a snapshot closes it.
		_ = session.Serve(func(stream *wire.Stream, request []byte) { a.accept(session, stream, request) })
	})
}

// call is one request being served.
type call struct {
	*wire.Messages
	stream *wire.Stream
	args   []byte
}

// A handler returns its result, which may be nil.
type handler func(a *agent, c *call) (wire.Record, error)

// errSpliced says that a handler has answered and used the stream for plain bytes.
var errSpliced = errors.New("stream spliced")

func handlerFor(op wire.Op) handler {
	switch op {
	case wire.OpSetup:
		return decoded((*agent).setup)
	case wire.OpStandby:
		return (*agent).standBy
	case wire.OpRenew:
		return (*agent).renew
	case wire.OpQuiesce:
		return (*agent).quiesce
	case wire.OpExec:
		return decoded(func(a *agent, c *call, r wire.Exec) (wire.Record, error) { return a.table.Exec(c.Messages, &r) })
	case wire.OpDial:
		return decoded((*agent).dial)
	case wire.OpTouch:
		return decoded((*agent).touch)
	case wire.OpAccept:
		return decoded((*agent).acceptClient)
	case wire.OpNetwork:
		return (*agent).serveNetwork
	case wire.OpPrepare:
		return decoded((*agent).prepare)
	case wire.OpExport:
		return decoded((*agent).export)
	case wire.OpImport:
		return decoded((*agent).importTree)
	case wire.OpLookup:
		return decoded((*agent).lookup)
	case wire.OpFlush:
		return decoded((*agent).flush)
	case wire.OpRefresh:
		return (*agent).refresh
	case wire.OpSealed:
		return (*agent).prepareSealed
	case wire.OpProcesses:
		return func(a *agent, c *call) (wire.Record, error) { return nil, a.table.List(c.Messages) }
	case wire.OpAttach:
		return decoded(func(a *agent, c *call, r wire.Attach) (wire.Record, error) { return a.table.Attach(c.Messages, &r) })
	case wire.OpControl:
		return decoded(func(a *agent, c *call, r wire.Control) (wire.Record, error) { return a.table.Control(c.Messages, &r) })
	case wire.OpUsage:
		return (*agent).usage
	case wire.OpStat, wire.OpList, wire.OpMkdir, wire.OpMove, wire.OpRemove, wire.OpWatch, wire.OpRead, wire.OpWrite:
		return decoded(func(_ *agent, c *call, r wire.PathRequest) (wire.Record, error) {
			return files.Serve(op, c.Messages, &r)
		})
	}
	return nil
}

// decoded gives handle the request's arguments.
func decoded[T any, P interface {
	*T
	wire.Record
}](handle func(*agent, *call, T) (wire.Record, error)) handler {
	return func(a *agent, c *call) (wire.Record, error) {
		var args T
		if err := wire.Decode(c.args, P(&args)); err != nil {
			return nil, err
		}
		return handle(a, c, args)
	}
}

func (a *agent) accept(session *wire.Session, stream *wire.Stream, request []byte) {
	op, args := wire.SplitRequest(request)
	if op == wire.OpHold {
		a.holdSession(session, stream)
		return
	}
	c := &call{Messages: wire.NewMessages(stream), stream: stream, args: args}
	if op == wire.OpQuiesce {
		session.AbortStreams(stream)
	}
	if op == wire.OpQuiesce || op == wire.OpRenew || op == wire.OpRefresh {
		// On either side of a snapshot, no other goroutine runs and no frame follows.
		a.serve(op, c)
		stream.Drop()
		return
	}
	go func() {
		defer stream.Close()
		a.serve(op, c)
	}()
}

func (a *agent) serve(op wire.Op, c *call) {
	var result wire.Record
	var err error
	if handle := handlerFor(op); handle != nil {
		result, err = handle(a, c)
	} else {
		err = fmt.Errorf("%s: %w", op, unix.ENOSYS)
	}
	// A reply that cannot be sent has nobody waiting for it.
	switch {
	case errors.Is(err, errSpliced):
	case err != nil:
		_ = c.Send(wire.KindError, wire.Encode(wire.NewFailure(err)))
	case result != nil:
		_ = c.Send(wire.KindDone, wire.Encode(result))
	default:
		_ = c.Send(wire.KindDone, nil)
	}
}

// quiesce leaves the disks whole, so that no clone repeats the warm-up's writes.
func (a *agent) quiesce(*call) (wire.Record, error) {
	unix.Sync()
	if a.identity.hostname == "" { // a guest on standby has none yet
		return nil, nil
	}
	wipeFreePages()
	return nil, a.identity.mapFiles()
}

// flush is the orderly end of a guest whose drives will be read again.
func (a *agent) flush(_ *call, f wire.Flush) (wire.Record, error) {
	a.table.Stop(unix.Signal(f.Signal), f.Grace)
	err := a.mounts.undo()
	unix.Sync()
	return nil, err
}

func (a *agent) lookup(_ *call, l wire.Lookup) (wire.Record, error) {
	found, err := account.Find(l.User)
	return &found, err
}
