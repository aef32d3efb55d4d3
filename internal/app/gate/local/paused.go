package local

import (
	"context"
	"path/filepath"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Fetch downloads what ref names.
func (n *Node) Fetch(ctx context.Context, ref string) error {
	_, err := n.Host.Resolve(ctx, ref, host.StartOptions{})
	return err
}

// Capture describes a sandbox that is paused.
func (n *Node) Capture(id string) (*capture.Capture, error) {
	return capture.Read(filepath.Join(n.Dirs.Paused(), id))
}

// Platform is that of a sandbox's template.
func (n *Node) Platform(ctx context.Context, id string) (snapshotfmt.Platform, error) {
	if c, err := n.Capture(id); err == nil {
		return c.Config.Platform, nil
	}
	s, err := n.Host.Sandbox(id)
	if err != nil {
		return snapshotfmt.Platform{}, err
	}
	config, err := s.Config(ctx)
	if err != nil {
		return snapshotfmt.Platform{}, err
	}
	return config.Platform, nil
}
