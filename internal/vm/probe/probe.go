// Package probe asks whether a server in a guest answers.
package probe

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/printable"
)

// requestTimeout is long because a server that is starting under emulation is slow.
const requestTimeout = 30 * time.Second

// Func returns why the guest is not ready yet.
type Func func(context.Context) error

// Dialer connects to a port of the guest.
type Dialer func(ctx context.Context, port int) (net.Conn, error)

// TCP passes if the port accepts a connection.
func TCP(dial Dialer, port int) Func {
	return func(ctx context.Context) error {
		conn, err := dial(ctx, port)
		if err != nil {
			return fmt.Errorf("port %d: %w", port, err)
		}
		conn.Close()
		return nil
	}
}

// HTTP passes if a GET is answered with a status below 400. Whatever host the URL
// names, the request goes to the guest.
func HTTP(dial Dialer, url string) Func {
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
			return err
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
