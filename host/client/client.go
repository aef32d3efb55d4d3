// Package client talks to the node daemon, `sbxpull serve`. It uses package
// sandbox's types, and its errors match sandbox's and registry's with errors.Is.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// ErrUnreachable means that no daemon answered, or that its connection broke.
var ErrUnreachable = errors.New("the daemon cannot be reached")

// Client is safe for concurrent use, and carries on after the daemon restarts.
type Client struct {
	socket    string
	transport *http.Transport
}

// New returns a client of the daemon at socket. If that is empty, it is where
// `sbxpull serve` listens for this $SBX_HOME. New makes no connection.
func New(socket string) (*Client, error) {
	if socket == "" {
		dirs, err := home.Find("")
		if err != nil {
			return nil, err
		}
		socket = dirs.DaemonSocket()
	}
	return &Client{socket, &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			conn, err := unixsock.Dial(socket)
			if err != nil {
				return nil, err
			}
			return conn, nil
		},
		DisableCompression:  true,
		MaxIdleConnsPerHost: 16,
		IdleConnTimeout:     time.Minute, // before the daemon's, so that no request meets a closing connection
	}}, nil
}

// Close closes idle connections. Sandboxes run on.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Pools describes the daemon's pools.
func (c *Client) Pools(ctx context.Context) (pools []sandbox.PoolStatus, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/pools", nil, &pools)
	return pools, err
}

// Room returns the limits of the daemon's host, what is taken, and what is free.
func (c *Client) Room(ctx context.Context) (room sandbox.Room, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/room", nil, &room)
	return room, err
}

// Refresh has the daemon read its list of templates and resolve their tags now.
// It returns when each new version has one warm sandbox.
func (c *Client) Refresh(ctx context.Context) (pools []sandbox.PoolStatus, err error) {
	err = c.call(ctx, http.MethodPost, "/v1/refresh", nil, &pools)
	return pools, err
}

// Claim returns a sandbox that is ready, from the template's pool if one waits.
// Relative paths and secrets are resolved in this process. The sandbox runs until
// it is stopped, so set opts.TTL against a crash; opts.Ephemeral is refused.
func (c *Client) Claim(ctx context.Context, template string, opts sandbox.StartOptions) (*Sandbox, error) {
	return c.ClaimWarm(ctx, template, "", opts)
}

// ClaimWarm takes a waiting sandbox of exactly this digest, or fails with
// host.ErrNotWarm. With no digest it is Claim.
func (c *Client) ClaimWarm(ctx context.Context, template, digest string, opts sandbox.StartOptions) (*Sandbox, error) {
	options, err := bind(opts)
	if err != nil {
		return nil, err
	}
	return c.fetchSandbox(ctx, http.MethodPost, "/v1/sandboxes", httpapi.Claim{Template: template, WarmDigest: digest, Options: options})
}

func bind(opts sandbox.StartOptions) (httpapi.Options, error) {
	if opts.Ephemeral {
		return httpapi.Options{}, fmt.Errorf("%w: the daemon cannot tie a sandbox to this process: set a TTL", sandbox.ErrInvalidOption)
	}
	opts, err := opts.Bind()
	return httpapi.NewOptions(opts), err
}

// Sandbox returns the sandbox with this whole id or name, and its present Info.
func (c *Client) Sandbox(ctx context.Context, id string) (*Sandbox, error) {
	if id == "" {
		return nil, fmt.Errorf("%w: the id is empty", sandbox.ErrNoSandbox)
	}
	return c.fetchSandbox(ctx, http.MethodGet, sandboxPath(id), nil)
}

// Sandboxes lists those that are running, paused or failed lately, oldest first.
func (c *Client) Sandboxes(ctx context.Context) (all []sandbox.Info, err error) {
	err = c.call(ctx, http.MethodGet, "/v1/sandboxes", nil, &all)
	return all, err
}

// Find lists those that match the terms of a sandbox.Filter.
func (c *Client) Find(ctx context.Context, terms ...string) (all []sandbox.Info, err error) {
	filter, err := sandbox.ParseFilter(terms...)
	if err == nil {
		err = c.call(ctx, http.MethodGet, "/v1/sandboxes?"+url.Values{"filter": terms}.Encode(), nil, &all)
	}
	// An older daemon answers with them all.
	return slices.DeleteFunc(all, func(info sandbox.Info) bool { return !filter.Match(info) }), err
}

func (c *Client) fetchSandbox(ctx context.Context, method, path string, request any) (*Sandbox, error) {
	s := &Sandbox{client: c}
	if err := c.call(ctx, method, path, request, &s.info); err != nil {
		return nil, err
	}
	return s, nil
}

// call makes a request in JSON. Either of request and result may be nil.
func (c *Client) call(ctx context.Context, method, path string, request, result any) error {
	var body, reply bytes.Buffer
	if request != nil {
		if err := json.NewEncoder(&body).Encode(request); err != nil {
			return err
		}
	}
	if err := c.transfer(ctx, method, path, &body, &reply); err != nil || result == nil {
		return err
	}
	return json.Unmarshal(reply.Bytes(), result)
}

// transfer makes a request, and copies the reply to out.
func (c *Client) transfer(ctx context.Context, method, path string, body io.Reader, out io.Writer) error {
	reply, err := c.open(ctx, method, path, body)
	if err != nil {
		return err
	}
	defer reply.Close()
	_, err = io.Copy(out, reply)
	return err
}

// open makes a request, and returns the body of a successful reply.
func (c *Client) open(ctx context.Context, method, path string, body io.Reader) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://daemon"+path, body)
	if err != nil {
		return nil, err
	}
	reply, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, c.lost(ctx, err)
	}
	if reply.StatusCode/100 != 2 {
		defer reply.Body.Close()
		return nil, refusal(reply)
	}
	return reply.Body, nil
}

func (c *Client) lost(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	// Not wrapped: a missing socket must not pass for a missing file in the guest.
	return fmt.Errorf("%w at %s: %s", ErrUnreachable, c.socket, err.Error())
}

func refusal(reply *http.Response) error {
	var failure httpapi.Error
	if json.NewDecoder(reply.Body).Decode(&failure) != nil || failure.Code == "" {
		return fmt.Errorf("the daemon answered %s: it may be older than this client", reply.Status)
	}
	return &failure
}
