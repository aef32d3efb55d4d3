package envd

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
)

// newPortTransport dials nothing but the sandbox of the request at hand.
func newPortTransport() *http.Transport {
	return &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			_, text, _ := net.SplitHostPort(address)
			port, err := parsePort(text)
			if err != nil {
				return nil, err
			}
			return visitOf(ctx).Guest.Dial(ctx, int(port))
		},
		// The way to a guest crosses no network, and its certificate is its own word.
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, TLSHandshakeTimeout: time.Minute,
		DisableCompression: true, IdleConnTimeout: 30 * time.Second, MaxResponseHeaderBytes: 256 << 10,
	}
}

var (
	quiet      = log.New(io.Discard, "", 0)
	errPrivate = api.Errorf(http.StatusForbidden, "this port needs its sandbox's traffic token, in the header %s", trafficHeader)
)

// forward passes a request, or a WebSocket, to a port of the guest's.
func (s *server) forward(w http.ResponseWriter, r *http.Request, id, portText string) error {
	port, err := parsePort(portText)
	if err != nil {
		return err
	}
	record, err := s.service.Lookup(id)
	owner := err == nil && same(r.Header.Get(accessHeader), record.AccessToken)
	invited := err == nil && same(r.Header.Get(trafficHeader), record.TrafficToken)
	if (record.PrivatePorts || s.privatePorts) && !owner && !invited {
		return errPrivate
	} else if err != nil {
		return errGone
	}
	api.Note(r.Context(), "port", portText)
	if r, err = s.enter(r, record, s.router.AdmitVisitor); errors.Is(err, errRevoked) && s.privatePorts {
		return errPrivate
	} else if err != nil {
		return err
	}
	proxy := httputil.ReverseProxy{
		Transport: s.ports, FlushInterval: -1, ErrorLog: quiet,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.SetXForwarded()
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.Host = "http", net.JoinHostPort(id, portText), record.HostFor(port, r.Host)
			p.Out.URL.RawQuery = r.URL.RawQuery
			if slices.Contains(record.HTTPSPorts, port) {
				p.Out.URL.Scheme = "https"
			}
			if p.Out.Header.Del(trafficHeader); owner {
				p.Out.Header.Del(accessHeader)
			}
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) {
			if err = errGone; !gone(failure) {
				if !errors.Is(failure, syscall.ECONNREFUSED) {
					api.Note(r.Context(), "error", failure.Error())
				}
				err = api.Errorf(http.StatusBadGateway, "The sandbox is running but port is not open, or gave no answer in HTTP: port %d", port)
			}
		},
	}
	proxy.ServeHTTP(w, r)
	return err
}
