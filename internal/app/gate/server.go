package gate

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

const (
	headerTimeout = 10 * time.Second
	idleTimeout   = 2 * time.Minute
	maxHeader     = 64 << 10
	// drainTimeout is how long requests get to finish when the gateway stops.
	drainTimeout = 5 * time.Second
)

// door is where callers come in.
type door struct {
	net.Listener
	tls *tls.Config
}

func listen(c Config) (*door, error) {
	d := &door{}
	if c.TLSCert != "" || c.TLSKey != "" {
		pair := &keyPair{cert: c.TLSCert, key: c.TLSKey}
		if _, err := pair.load(nil); err != nil {
			return nil, errkind.Invalid(fmt.Errorf("reading --tls-cert and --tls-key: %w", err))
		}
		d.tls = &tls.Config{GetCertificate: pair.load}
	}
	address, err := net.ResolveTCPAddr("tcp", c.Listen)
	if err != nil {
		return nil, errkind.Invalid(fmt.Errorf("--listen takes HOST:PORT: %w", err))
	}
	if d.tls == nil && !c.Insecure && !address.IP.IsLoopback() {
		return nil, errkind.Invalid(fmt.Errorf("%s is not loopback, so keys would cross the network in the clear: give --tls-cert and --tls-key, or behind a proxy that has TLS, --insecure-http", c.Listen))
	}
	d.Listener, err = net.Listen("tcp", address.String())
	return d, err
}

// keyPair reads its files again when the certificate changes, so a renewal needs no restart.
type keyPair struct {
	cert, key string

	mu       sync.Mutex
	modified time.Time
	last     *tls.Certificate
}

func (p *keyPair) load(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	info, err := os.Stat(p.cert)
	if err == nil && !info.ModTime().Equal(p.modified) {
		var pair tls.Certificate
		if pair, err = tls.LoadX509KeyPair(p.cert, p.key); err == nil {
			p.modified, p.last = info.ModTime(), &pair
		}
	}
	if p.last == nil {
		return nil, err
	}
	return p.last, nil // a renewal may be half written
}

func (g *gateway) newServer(h http.Handler) *http.Server {
	return &http.Server{
		Handler: h, ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeader,
		ErrorLog: slog.NewLogLogger(g.Log.Handler(), slog.LevelWarn),
	}
}

func (g *gateway) serve(handler http.Handler) error {
	ctx, d := g.ctx, g.door
	failed := make(chan error, 2)
	if g.StatusAddress != "" {
		listener, err := net.Listen("tcp", g.StatusAddress)
		if err != nil {
			return fmt.Errorf("listening for status requests: %w", err)
		}
		status := g.newServer(g.statusRoutes())
		defer status.Close()
		go func() { failed <- status.Serve(listener) }()
		g.Log.Info(fmt.Sprintf("status on http://%s", listener.Addr()))
	}
	server := g.newServer(handler)
	server.TLSConfig, server.ConnState = d.tls, newWaiting(maxWaiting).track
	url, run := "http://"+d.Addr().String(), func() error { return server.Serve(d) }
	if d.tls != nil {
		url, run = "https://"+d.Addr().String(), func() error { return server.ServeTLS(d, "", "") }
	}
	if g.Listening != nil {
		g.Listening(url)
	}
	go func() { failed <- run() }()
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
	defer cancel()
	if errors.Is(server.Shutdown(ctx), context.DeadlineExceeded) {
		_ = server.Close() // its listener is closed already
	}
	return err
}

func openAudit(c Config) (*os.File, error) {
	if c.AuditLog == "-" {
		return os.Stdout, nil
	}
	path := cmp.Or(c.AuditLog, filepath.Join(c.Dirs.Logs(), "gateway.jsonl"))
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
}
