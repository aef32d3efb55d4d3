// Package mcp gives each MCP client sandboxes of its own, which end when it goes.
package mcp

import (
	"context"
	"sync"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/version"
)

const instructions = `You have a Linux sandbox, which starts at the first call and ends with this session.
Its network is closed, but for what its operator has allowed. Tools use that sandbox unless
you pass the id of another, from fork or create_sandbox.`

// Config is what differs between a gateway's server and one on stdio.
type Config struct {
	Service *service.Service
	// Template is what a client's first sandbox starts from.
	Template string
	// Expose returns how the client reaches a guest's port.
	Expose func(ctx context.Context, box service.Sandbox, port int) (Exposed, error)
	// Explain returns what a client may learn of an error.
	Explain func(error) error
}

// Exposed is a way to a guest's port.
type Exposed struct {
	URL     string            `json:"url"`
	Headers map[string]string `json:"headers,omitempty" jsonschema:"headers that each request must have"`
}

// server serves one tenant's clients.
type server struct {
	Config
	sdk    *sdk.Server
	tenant func() *tenant.Tenant

	mu       sync.Mutex
	sessions map[*sdk.ServerSession]*session
}

func newServer(config Config, tenant func() *tenant.Tenant) *server {
	s := &server{Config: config, tenant: tenant, sessions: map[*sdk.ServerSession]*session{}}
	s.sdk = sdk.NewServer(&sdk.Implementation{Name: "sbxgate", Version: version.String()}, &sdk.ServerOptions{Instructions: instructions})
	s.addTools()
	return s
}

// Serve serves one client, and returns when it has gone, and its sandboxes too.
func Serve(ctx context.Context, config Config, t *tenant.Tenant, transport sdk.Transport) error {
	s := newServer(config, func() *tenant.Tenant { return t })
	client, err := s.sdk.Connect(ctx, transport, nil)
	if err != nil {
		return err
	}
	own := s.session(client)
	defer own.end()
	select {
	case <-ctx.Done():
	case <-own.ctx.Done():
	}
	return nil
}

func (s *server) session(client *sdk.ServerSession) *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sessions[client] == nil {
		own := newSession(s)
		s.sessions[client] = own
		go func() {
			_ = client.Wait() // however it went, it has gone
			own.end()
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.sessions, client)
		}()
	}
	return s.sessions[client]
}

// addTool makes a call end with its session, and its error one that the client may read.
func addTool[In, Out any](s *server, tool *sdk.Tool, do func(*session, context.Context, In) (Out, error)) {
	sdk.AddTool(s.sdk, tool, func(ctx context.Context, request *sdk.CallToolRequest, in In) (_ *sdk.CallToolResult, out Out, err error) {
		own := s.session(request.Session)
		select {
		case own.calls <- struct{}{}:
			defer func() { <-own.calls }()
		default:
			return nil, out, tenant.OverLimit("this session has %d calls under way, which is the limit", maxCalls)
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(own.ctx, cancel)()
		if out, err = do(own, ctx, in); err != nil {
			err = s.Explain(err)
		}
		return nil, out, err
	})
}
