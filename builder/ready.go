package builder

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sbxkit/sbxkit/internal/base/printable"
)

const (
	firstProbeDelay = 25 * time.Millisecond
	lastProbeDelay  = 500 * time.Millisecond
	// requestTimeout is long because a server that is starting under emulation is slow.
	requestTimeout = 30 * time.Second
)

// A probe returns why the guest is not ready yet.
type probe func(context.Context) error

// dialer connects to a port on the guest's loopback.
type dialer func(ctx context.Context, port int) (net.Conn, error)

// await tries p until it passes. When ctx ends first, the error has the last
// try's reason too.
func await(ctx context.Context, p probe) error {
	var last error
	delay := backoff.ExponentialBackOff{InitialInterval: firstProbeDelay, Multiplier: 2, MaxInterval: lastProbeDelay}
	for {
		err := p(ctx)
		if err == nil || errors.Is(err, ErrInvalid) {
			return err
		}
		if ctx.Err() == nil {
			last = err
		}
		select {
		case <-time.After(delay.NextBackOff()):
			continue
		case <-ctx.Done():
		}
		cause := context.Cause(ctx)
		if _, late := errors.AsType[deadlineError](cause); !late {
			return cause
		}
		if stage, ok := errors.AsType[*StageError](last); ok {
			return withOutput(fmt.Errorf("%w; the last try: %w", cause, stage.Err), stage.Output)
		}
		return fmt.Errorf("%w; the last try: %w", cause, cmp.Or(last, errors.New("no answer")))
	}
}

func tcpProbe(dial dialer, port int) probe {
	return func(ctx context.Context) error {
		conn, err := dial(ctx, port)
		if err != nil {
			return fmt.Errorf("port %d: %w", port, err)
		}
		conn.Close()
		return nil
	}
}

func httpProbe(dial dialer, url string) probe {
	client := &http.Client{
		Timeout:       requestTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
				_, port, _ := net.SplitHostPort(address) // net/http made it
				number, _ := strconv.Atoi(port)
				return dial(ctx, number)
			},
			// The connection never leaves this process and its guest.
			TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
			DisableKeepAlives:      true,
			MaxResponseHeaderBytes: 64 << 10,
		},
	}
	return func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return mark(err, ErrInvalid)
		}
		response, err := client.Do(request)
		if err != nil {
			return errors.New(printable.Text(err.Error()))
		}
		response.Body.Close()
		if response.StatusCode >= http.StatusBadRequest {
			return fmt.Errorf("%s answered with status %d", url, response.StatusCode)
		}
		return nil
	}
}
