package mcp

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// oneGuest is a node with one sandbox, which tells when it is stopped.
type oneGuest struct {
	service.Node
	guest fakeGuest
}

type fakeGuest struct {
	service.Guest
	stopped chan struct{}
}

func (oneGuest) Describe(context.Context, string) (*snapshotfmt.Config, error) {
	return new(snapshotfmt.Config), nil
}
func (n oneGuest) Find(context.Context, string) (service.Guest, error) { return n.guest, nil }
func (n oneGuest) Start(context.Context, string, sandbox.StartOptions) (service.Guest, error) {
	return n.guest, nil
}

func (fakeGuest) Info() sandbox.Info           { return sandbox.Info{ID: "one", State: sandbox.StateRunning} }
func (g fakeGuest) Stop(context.Context) error { close(g.stopped); return nil }
func (fakeGuest) Exec(context.Context, sandbox.Command) (exit sandbox.Exit, _ error) {
	return exit, nil
}

func TestAClientThatVanishesLeavesNoSandbox(t *testing.T) {
	for name, streams := range map[string]bool{"its stream is lost": true, "it falls silent": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			guest := fakeGuest{stopped: make(chan struct{})}
			sandboxes, err := service.Open(t.Context(), service.Config{Node: oneGuest{guest: guest}, Log: logging.Discard})
			if err != nil {
				t.Fatal(err)
			}
			h := &HTTP{Config: Config{Service: sandboxes, Template: "base"}, Lost: time.Hour, Idle: 2 * time.Second}
			if streams {
				h.Lost, h.Idle = time.Millisecond, time.Hour
			}
			var gone atomic.Bool
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if gone.Load() {
					panic(http.ErrAbortHandler)
				} else if err := h.Serve(w, r, &tenant.Tenant{ID: "a", Limits: tenant.DefaultLimits}); err != nil {
					api.Fail(w, r, err)
				}
			}))
			defer server.Close()
			transport := &sdk.StreamableClientTransport{Endpoint: server.URL, DisableStandaloneSSE: !streams, MaxRetries: -1}
			client, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil)
			if err != nil {
				t.Fatal(err)
			}
			defer client.Close()
			if result, err := client.CallTool(t.Context(), &sdk.CallToolParams{Name: "run_command", Arguments: map[string]any{"command": "true"}}); err != nil || result.IsError {
				t.Fatal(result, err)
			}
			gone.Store(true)
			server.CloseClientConnections()
			select {
			case <-guest.stopped:
			case <-time.After(time.Minute):
				t.Error("its sandbox runs on")
			}
		})
	}
}

func TestALargeRequestIsRefused(t *testing.T) {
	request := httptest.NewRequest(http.MethodPost, "/mcp", strings.NewReader(strings.Repeat(" ", maxRequest+1)))
	for _, request.ContentLength = range []int64{maxRequest + 1, -1} {
		if err := new(HTTP).Serve(httptest.NewRecorder(), request, nil); api.Public(t.Context(), err).Code != http.StatusRequestEntityTooLarge {
			t.Errorf("got %v", err)
		}
	}
}

func TestLongOutputIsCutWithANote(t *testing.T) {
	var short, long output
	_, _ = short.Write([]byte(strings.Repeat("€", (keptHead+keptTail)/3)))
	for _, part := range []string{"first\xff", strings.Repeat("x", 1<<20), "last"} {
		_, _ = long.Write([]byte(part))
	}
	if text := short.String(); strings.Trim(text, "€") != "" {
		t.Error("what fits was changed")
	}
	if text := long.String(); len(text) > keptHead+keptTail+200 || !strings.HasPrefix(text, "first\uFFFD") || !strings.HasSuffix(text, "xlast") || !strings.Contains(text, "of 1048586 bytes were cut") {
		t.Errorf("got %d bytes: %.20q", len(text), text)
	}
}
