package supervisor

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// listen serves the control socket. Only the sandbox's owner can enter its directory.
func (s *supervisor) listen() error {
	listener, err := unixsock.Listen(filepath.Join(s.record.VM.Dir, controlSocket))
	if err != nil {
		return err
	}
	s.hold(listener)
	go acceptAll(listener, s.serve)
	return nil
}

func acceptAll(listener net.Listener, serve func(wire.Conn)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			time.Sleep(50 * time.Millisecond)
			continue
		}
		go func() {
			defer conn.Close()
			serve(conn.(wire.Conn))
		}()
	}
}

func (s *supervisor) serve(conn wire.Conn) {
	m := wire.NewMessages(conn)
	kind, payload, err := m.Receive()
	if err != nil {
		return
	}
	if kind == kindGuest {
		stream, err := s.openInGuest(payload)
		if err == nil {
			wire.Splice(conn, stream)
		} else if !errors.Is(err, wire.ErrClosed) {
			reply(m, nil, err)
		}
		return
	}
	var o order
	if err := json.Unmarshal(payload, &o); err != nil {
		reply(m, nil, err)
		return
	}
	if o.Verb == verbTether {
		reply(m, nil, nil)
		s.followOwner(m)
		return
	}
	s.orders.RLock()
	defer s.orders.RUnlock()
	result, err := s.obey(o)
	if errors.Is(err, wire.ErrClosed) {
		return // the client finds the reason in the sandbox's record
	}
	if err != nil {
		err = s.refusal(err)
	}
	reply(m, result, err)
}

func (s *supervisor) obey(o order) (any, error) {
	switch o.Verb {
	case verbClaim:
		return s.claimWarm(o.Options)
	case verbForward:
		return s.forward(o.Port)
	case verbTTL:
		return s.publish(func(*Info) { s.expireIn(o.TTL) })
	case verbConsole:
		return []byte(s.mask(s.machine.Console().String())), nil
	case verbConfig:
		return s.spec.Bundle.Config, nil
	case verbWait:
		<-s.gone
		return nil, nil
	case verbStop:
		s.stop(errAsked)
		<-s.gone
		return nil, s.endErr
	}
	return nil, fmt.Errorf("this sandbox was started by an older release, which cannot do %q", o.Verb)
}

func (s *supervisor) claimWarm(o Options) (Info, error) {
	s.claiming.Lock()
	defer s.claiming.Unlock()
	if s.ctx.Err() != nil {
		return Info{}, wire.ErrClosed
	}
	if s.info().State != Warm {
		return Info{}, errors.New("the sandbox is not waiting in a pool")
	}
	watch := &stopwatch{Last: time.Now()}
	// The agent is asked first: a guest that died in the pool is no fault of this
	// claim, which can go to another sandbox as long as it has taken nothing.
	if err := s.renew(); err != nil {
		s.stop(err)
		return Info{}, wire.ErrClosed
	}
	if err := s.claim(o, s.gather(o), watch); err != nil {
		s.stop(errAsked) // it may hold part of this user's files
		return Info{}, err
	}
	return s.info(), nil
}

// openInGuest passes a client's request on, with the sandbox's defaults filled in.
func (s *supervisor) openInGuest(request []byte) (wire.Conn, error) {
	s.mu.Lock()
	state, defaults := s.record.State, s.defaults
	s.mu.Unlock()
	if state != Running {
		return nil, fmt.Errorf("the sandbox is %s, and takes no commands yet", state)
	}
	err := s.awaitFurnished()
	if err != nil {
		return nil, err
	}
	switch op, args := wire.SplitRequest(request); op {
	case wire.OpExec:
		var e wire.Exec
		err = wire.Decode(args, &e)
		e.Env, e.User, e.Dir = slices.Concat(defaults.Env, e.Env), cmp.Or(e.User, defaults.User), within(defaults.Workdir, e.Dir)
		request = wire.Request(op, &e)
	case wire.OpImport:
		var i wire.Import
		err = wire.Decode(args, &i)
		i.User, i.Path = cmp.Or(i.User, defaults.User), within(defaults.Workdir, i.Path)
		request = wire.Request(op, &i)
	case wire.OpExport:
		var e wire.Export
		err = wire.Decode(args, &e)
		e.Path = within(defaults.Workdir, e.Path)
		request = wire.Request(op, &e)
	}
	if err != nil {
		return nil, err
	}
	return s.machine.Channel().Open(s.ctx, request)
}

// within resolves a guest path against dir. It does not clean it, since a final
// slash or dot means something to a copy.
func within(dir, name string) string {
	switch {
	case name == "":
		return dir
	case path.IsAbs(name):
		return name
	case dir == "" || dir == "/":
		return "/" + name
	}
	return dir + "/" + name
}
