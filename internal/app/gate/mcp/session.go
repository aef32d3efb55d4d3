package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	maxCalls = 32
	// lifetime is a sandbox's time-to-live. It ends with its session, or with this process, long before.
	lifetime = service.MaxTimeout
)

// session is what one client has.
type session struct {
	*server
	ctx    context.Context
	cancel context.CancelFunc
	calls  chan struct{}

	// changing is held while sandboxes are made or ended.
	changing sync.Mutex

	mu       sync.Mutex
	template string
	first    string
	owned    []string
}

func newSession(s *server) *session {
	own := &session{server: s, template: s.Template, calls: make(chan struct{}, maxCalls)}
	own.ctx, own.cancel = context.WithCancel(context.Background())
	return own
}

// end returns when the session's sandboxes are gone.
func (s *session) end() {
	s.cancel()
	s.changing.Lock()
	defer s.changing.Unlock()
	s.mu.Lock()
	owned := s.owned
	s.owned = nil
	s.mu.Unlock()
	var stopping sync.WaitGroup
	for _, id := range owned {
		stopping.Go(func() { _ = s.Service.Kill(context.Background(), s.tenant(), id) }) // it may have ended
	}
	stopping.Wait()
}

// adopt makes the sandboxes that start returns the session's.
func (s *session) adopt(start func() ([]service.Sandbox, error)) (ids []string, _ error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	if err := s.ctx.Err(); err != nil {
		return nil, err
	}
	started, err := start()
	for _, box := range started {
		ids = append(ids, box.ID)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.owned = append(s.owned, ids...)
	return ids, err
}

func (s *session) create(ctx context.Context, template string) ([]service.Sandbox, error) {
	box, err := s.Service.Create(ctx, s.tenant(), service.Spec{Template: template, Timeout: lifetime, Ephemeral: true, Metadata: map[string]string{"client": "mcp"}})
	if err != nil {
		return nil, err
	}
	return []service.Sandbox{box}, nil
}

// choose returns the id that a call names, or else the first sandbox's, which may be empty.
func (s *session) choose(id string) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if id != "" && !slices.Contains(s.owned, id) {
		return "", errkind.Mark(fmt.Errorf("this session has no sandbox %.64q", id), sandbox.ErrNoSandbox)
	}
	return cmp.Or(id, s.first), nil
}

// sandbox returns the one that a call is for. It starts the first.
func (s *session) sandbox(ctx context.Context, named string) (service.Sandbox, error) {
	id, err := s.choose(named)
	if id == "" && err == nil {
		_, err = s.adopt(func() (started []service.Sandbox, err error) {
			if id, _ = s.choose(""); id != "" { // another call was first
				return nil, nil
			}
			if started, err = s.create(ctx, s.template); err == nil {
				s.mu.Lock()
				defer s.mu.Unlock()
				id, s.first = started[0].ID, started[0].ID
			}
			return started, err
		})
	}
	if err != nil {
		return service.Sandbox{}, err
	}
	box, err := s.Service.Running(ctx, s.tenant(), id)
	if errors.Is(err, sandbox.ErrNoSandbox) {
		s.forget(id)
		err = errkind.Mark(errors.New("the sandbox has ended, and its files with it: a call that names none gets a new one"), err)
	}
	return box, err
}

func (s *session) forget(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.owned = slices.DeleteFunc(s.owned, func(owned string) bool { return owned == id }); s.first == id {
		s.first = ""
	}
}
