package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// serve handles one connection to the control socket.
func (s *supervisor) serve(conn wire.Conn) {
	m := wire.NewMessages(conn)
	kind, payload, err := m.Receive()
	if err != nil {
		return
	}
	var r control.Request
	if kind == control.KindGuest {
		if stream, err := s.openInGuest(payload); err != nil {
			s.replyOn(m)(nil, err)
		} else {
			wire.Splice(conn, stream)
		}
	} else if err := json.Unmarshal(payload, &r); err != nil {
		control.Reply(m, nil, err)
	} else if r.Method == control.MethodTether {
		control.Reply(m, nil, nil)
		s.followOwner(m)
	} else if r.Method == control.MethodSave {
		s.ask(func(reply answer) { s.save(r.Save, func() error { return s.awaitDecision(conn, m) }, reply) }, s.replyOn(m))
	} else {
		s.ask(func(reply answer) { s.handle(r, reply) }, s.replyOn(m))
	}
}

// replyOn answers with no secret. A client that is told nothing finds the reason
// in the sandbox's record.
func (s *supervisor) replyOn(m *wire.Messages) answer {
	return func(result any, err error) {
		if err == nil {
			control.Reply(m, result, nil)
		} else if !errors.Is(err, wire.ErrClosed) {
			control.Reply(m, nil, errkind.Mark(errors.New(s.mask(err.Error())), err))
		}
	}
}

// ask runs an event that answers, and passes its answer on from this goroutine,
// so that a client that does not read holds up nothing else.
func (s *supervisor) ask(event func(answer), reply answer) {
	answered := make(chan func(), 1)
	if s.post(func() {
		s.replies.Add(1)
		event(func(result any, err error) { answered <- func() { reply(result, err) } })
	}) {
		(<-answered)()
		s.replies.Done()
	}
}

func (s *supervisor) handle(r control.Request, reply answer) {
	switch {
	case r.Method == control.MethodConsole:
		reply([]byte(s.mask(s.vm.Console().String())), nil)
	case r.Method == control.MethodConfig:
		reply(s.spec.Bundle.Config, nil)
	case r.Method == control.MethodWait:
		s.atEnd = append(s.atEnd, func(error) { reply(nil, s.asked) })
	case r.Method == control.MethodYield:
		s.yield(reply)
	case r.Method == control.MethodStop:
		s.atEnd = append(s.atEnd, func(err error) { reply(nil, err) })
		s.stop(nil)
	case s.phase == stopping:
		s.tooLate(reply)
	case r.Method == control.MethodStats:
		var stats sandbox.Stats
		s.aside(func() (err error) { stats, err = s.stats(); return err }, func(err error) { reply(stats, err) })
	case s.pausing: // a pause keeps what was set when it began
		s.queued = append(s.queued, func() { s.handle(r, reply) })
	case r.Method == control.MethodClaim:
		s.claimWarm(r, reply)
	case r.Method == control.MethodTTL:
		s.update(sandbox.Update{TTL: &r.TTL}, reply)
	case r.Method == control.MethodForward:
		s.update(sandbox.Update{Ports: []sandbox.Port{r.Port}}, reply)
	case r.Method == control.MethodUpdate:
		s.update(r.Update, reply)
	default:
		reply(nil, fmt.Errorf("this sandbox was started by an older release, which cannot do %q", r.Method))
	}
}

// tooLate answers when the sandbox has ended, and its record can say why.
func (s *supervisor) tooLate(reply answer) {
	s.atEnd = append(s.atEnd, func(error) { reply(nil, wire.ErrClosed) })
}

func (s *supervisor) notReady() error {
	return errkind.Mark(fmt.Errorf("the sandbox is %s, and takes no commands yet", s.record.State), errkind.ErrConflict)
}

func (s *supervisor) admit(reply answer) {
	switch {
	case s.phase == stopping:
		s.tooLate(reply)
	case s.record.State != sandbox.StateRunning:
		reply(nil, s.notReady())
	case s.frozen:
		s.held = append(s.held, func() { s.admit(reply) })
	default:
		reply(s.defaults, nil)
	}
}

// awaitCommands returns the defaults of commands, once the guest can take them.
func (s *supervisor) awaitCommands() (defaults snapshotfmt.Process, err error) {
	err = wire.ErrClosed
	s.ask(s.admit, func(result any, refusal error) {
		if err = refusal; err == nil {
			defaults = result.(snapshotfmt.Process)
		}
	})
	if err != nil {
		return defaults, err
	}
	return defaults, s.awaitProvisioned()
}

// openInGuest passes a client's request on, with the sandbox's defaults filled in.
func (s *supervisor) openInGuest(request []byte) (wire.Conn, error) {
	defaults, err := s.awaitCommands()
	if err == nil {
		request, err = wire.WithDefaults(request, slices.Concat(defaults.Env, s.resources.TrustEnv()), defaults.User, defaults.Workdir)
	}
	if err != nil {
		return nil, err
	}
	return s.open(s.ctx, request)
}

// followOwner stops the sandbox when the process at the other end does, unless it detaches.
func (s *supervisor) followOwner(m *wire.Messages) {
	if kind, _, err := m.Receive(); err != nil || kind != wire.KindEnd {
		s.fail(nil)
		<-s.gone
	}
}
