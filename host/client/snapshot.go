package client

import (
	"context"
	"net/http"
	"path/filepath"
	"strings"

	"github.com/sbxkit/sbxkit/internal/sandbox/httpapi"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Snapshot stores the sandbox as a template. The sandbox goes on.
func (s *Sandbox) Snapshot(ctx context.Context, opts sandbox.SnapshotOptions) (sandbox.Snapshot, error) {
	return s.save(ctx, "/snapshot", opts)
}

// Pause saves the sandbox, and ends its processes on the host. After an error it runs on.
func (s *Sandbox) Pause(ctx context.Context, opts sandbox.SnapshotOptions) (sandbox.Snapshot, error) {
	saved, err := s.save(ctx, "/pause", opts)
	if err == nil {
		_ = s.change(ctx, http.MethodGet, "", nil) // it is paused, whatever its Info says
	}
	return saved, err
}

func (s *Sandbox) save(ctx context.Context, rest string, opts sandbox.SnapshotOptions) (saved sandbox.Snapshot, err error) {
	if opts.SignKey != "" {
		if opts.SignKey, err = filepath.Abs(opts.SignKey); err != nil {
			return saved, err
		}
	}
	err = s.client.call(ctx, http.MethodPost, s.at(rest), opts, &saved)
	return saved, err
}

// Fork returns count clones of the sandbox as it is now, all of them or none.
func (s *Sandbox) Fork(ctx context.Context, count int, opts sandbox.StartOptions) (forks []*Sandbox, _ error) {
	options, err := bind(opts)
	var all []sandbox.Info
	if err == nil {
		err = s.client.call(ctx, http.MethodPost, s.at("/fork"), httpapi.Fork{Count: &count, Options: options}, &all)
	}
	for _, info := range all {
		forks = append(forks, &Sandbox{client: s.client, info: info})
	}
	return forks, err
}

// Resume runs a paused sandbox again. what is its whole id or its name, or the
// reference, with a tag or a digest, that its pause stored.
func (c *Client) Resume(ctx context.Context, what string, opts sandbox.StartOptions) (*Sandbox, error) {
	options, err := bind(opts)
	if err != nil {
		return nil, err
	}
	if strings.ContainsAny(what, ":/@") {
		return c.fetchSandbox(ctx, http.MethodPost, "/v1/resume", httpapi.Resume{Ref: what, Options: options})
	}
	return c.fetchSandbox(ctx, http.MethodPost, sandboxPath(what)+"/resume", options)
}
