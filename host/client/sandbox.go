package client

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Sandbox is a sandbox reached through the daemon. Its methods do what
// host.Sandbox's do, and are safe for concurrent use.
type Sandbox struct {
	client *Client

	mu   sync.Mutex
	info sandbox.Info
}

func sandboxPath(id string) string { return "/v1/sandboxes/" + url.PathEscape(id) }

func (s *Sandbox) at(rest string) string { return sandboxPath(s.ID()) + rest }

// ID names the sandbox on its host.
func (s *Sandbox) ID() string { return s.Info().ID }

// Info describes the sandbox as it was when this value last changed or found it.
func (s *Sandbox) Info() sandbox.Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.info
}

// Stop ends the sandbox and removes its files. Stopping one that has ended is no error.
// It asks even if ctx has ended, as in a deferred call.
func (s *Sandbox) Stop(ctx context.Context) error {
	if ctx.Err() != nil {
		var cancel func()
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
	}
	err := s.client.call(ctx, http.MethodDelete, s.at(""), nil, nil)
	if errors.Is(err, sandbox.ErrNoSandbox) {
		return nil
	}
	return err
}

// SetTTL stops the sandbox after ttl from now, or with zero, never.
func (s *Sandbox) SetTTL(ctx context.Context, ttl time.Duration) error {
	return s.change(ctx, http.MethodPut, "/ttl", httpapi.TTL{TTL: (*httpapi.Duration)(&ttl)})
}

// Update changes the sandbox's time-to-live, allowlist, ports and injections while it runs.
func (s *Sandbox) Update(ctx context.Context, u sandbox.Update) error {
	u, err := u.Bind()
	if err != nil {
		return err
	}
	return s.change(ctx, http.MethodPatch, "", httpapi.NewUpdate(u))
}

// Stats returns what the sandbox uses, as its host sees it.
func (s *Sandbox) Stats(ctx context.Context) (stats sandbox.Stats, err error) {
	err = s.client.call(ctx, http.MethodGet, s.at("/stats"), nil, &stats)
	return stats, err
}

// change makes a request that is answered with the sandbox's Info.
func (s *Sandbox) change(ctx context.Context, method, rest string, request any) error {
	var info sandbox.Info
	if err := s.client.call(ctx, method, s.at(rest), request, &info); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.info = info
	return nil
}

// Forward opens a port on the host, and returns it with the address that it got.
func (s *Sandbox) Forward(ctx context.Context, port sandbox.Port) (opened sandbox.Port, err error) {
	if err := s.client.call(ctx, http.MethodPost, s.at("/ports"), port, &opened); err != nil {
		return sandbox.Port{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.info.Ports = append(s.info.Ports, opened)
	return opened, nil
}

// ReadFile returns a file's content, or an error if it has more than limit bytes.
func (s *Sandbox) ReadFile(ctx context.Context, path string, limit int64) ([]byte, error) {
	var content bytes.Buffer
	rest := fmt.Sprintf("/file?path=%s&limit=%d", url.QueryEscape(path), limit)
	if err := s.client.transfer(ctx, http.MethodGet, s.at(rest), nil, &content); err != nil {
		return nil, err
	}
	return content.Bytes(), nil
}

// WriteFile replaces a file atomically, and makes its missing directories.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content []byte, perm fs.FileMode) error {
	rest := fmt.Sprintf("/file?path=%s&mode=%o", url.QueryEscape(path), perm.Perm())
	return s.client.transfer(ctx, http.MethodPut, s.at(rest), bytes.NewReader(content), io.Discard)
}

// CopyIn unpacks a tar inside path if that is a directory or ends with a slash;
// otherwise its one top entry is renamed to path.
func (s *Sandbox) CopyIn(ctx context.Context, path string, tar io.Reader) error {
	return s.client.transfer(ctx, http.MethodPut, s.at("/archive?path="+url.QueryEscape(path)), io.NopCloser(tar), io.Discard)
}

// CopyOut writes a file or a directory as a tar, under its own last element.
func (s *Sandbox) CopyOut(ctx context.Context, path string, tar io.Writer) error {
	return s.client.transfer(ctx, http.MethodGet, s.at("/archive?path="+url.QueryEscape(path)), nil, tar)
}

// Changes lists what was changed in a writable project.
func (s *Sandbox) Changes(ctx context.Context) (changes []sandbox.Change, err error) {
	err = s.client.call(ctx, http.MethodGet, s.at("/changes"), nil, &changes)
	return changes, err
}

// ExportChanges writes those changes as a tar, in which .wh.NAME marks a deletion.
func (s *Sandbox) ExportChanges(ctx context.Context, tar io.Writer) error {
	return s.client.transfer(ctx, http.MethodGet, s.at("/changes/archive"), nil, tar)
}

// Dial connects to a TCP port in the guest, and opens nothing on the
// host. ctx bounds only the connecting.
func (s *Sandbox) Dial(ctx context.Context, port int) (net.Conn, error) {
	conn, err := unixsock.Dial(s.client.socket)
	if err != nil {
		return nil, s.client.lost(ctx, err)
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer stop()
	// A failure to write shows as one to read.
	_, _ = fmt.Fprintf(conn, "GET %s/ports/%d HTTP/1.1\r\nHost: daemon\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", s.at(""), port, httpapi.Tunnel)
	in := bufio.NewReader(conn)
	reply, err := http.ReadResponse(in, nil) //nolint:bodyclose // conn is closed or returned
	if err != nil {
		err = s.client.lost(ctx, err)
	} else if reply.StatusCode != http.StatusSwitchingProtocols {
		err = refusal(reply)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return tunnel{conn, in}, nil
}

// tunnel reads through the buffer that may hold a server's first words.
type tunnel struct {
	net.Conn
	in io.Reader
}

func (t tunnel) Read(p []byte) (int, error) { return t.in.Read(p) }

// CloseWrite tells the guest's server that nothing more will be sent.
func (t tunnel) CloseWrite() error { return t.Conn.(*net.UnixConn).CloseWrite() }
