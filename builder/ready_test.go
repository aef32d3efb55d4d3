package builder

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/vm/probe"
)

// guestWith is a guest whose port 8080 is server.
func guestWith(server *httptest.Server) probe.Dialer {
	return func(_ context.Context, port int) (net.Conn, error) {
		if port != 8080 {
			return nil, errors.New("connection refused")
		}
		return net.Dial("tcp", server.Listener.Addr().String())
	}
}

func TestHTTPProbeWaitsForAGoodStatus(t *testing.T) {
	var requests atomic.Int32
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) < 3 || r.Host != "localhost:8080" {
			http.Error(w, "starting", http.StatusServiceUnavailable)
			return
		}
		http.Redirect(w, r, "https://localhost:1/login", http.StatusFound)
	}))
	defer server.Close()
	ctx, cancel := withDeadline(t.Context(), time.Minute)
	defer cancel()
	if err := await(ctx, probe.HTTP(guestWith(server), "https://localhost:8080/")); err != nil || requests.Load() != 3 {
		t.Errorf("got %v after %d requests, want success after 3", err, requests.Load())
	}
}

func TestAwaitReportsTheLastTry(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	for want, p := range map[string]probe.Func{
		"port 80: connection refused":                     probe.TCP(guestWith(server), 80),
		"http://127.0.0.1:8080/ answered with status 404": probe.HTTP(guestWith(server), "http://127.0.0.1:8080/"),
	} {
		ctx, cancel := context.WithCancelCause(t.Context())
		tries := 0
		err := await(ctx, func(ctx context.Context) error {
			if tries++; tries == 2 {
				cancel(deadlineError(time.Minute))
				return context.Canceled
			}
			return p(ctx)
		})
		if got := fmt.Sprint(err); got != "timed out after 1m0s; the last try: "+want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAwaitGivesUpOnAMissingProgram(t *testing.T) {
	err := await(t.Context(), func(context.Context) error { return invalidf("curl is not in the guest's PATH") })
	if !errors.Is(err, ErrInvalid) || strings.Contains(err.Error(), "timed out") {
		t.Errorf("got %v", err)
	}
}
