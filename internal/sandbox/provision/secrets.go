package provision

import (
	"context"
	"path"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// secretFile returns the file that holds a value, and remembers to mask it.
func (r *Resources) secretFile(id string, value []byte) wire.File {
	r.Secrets.Add(id, value)
	return wire.File{Path: path.Join(wire.SecretsDir, id), Data: value, UID: r.Config.Process.UID, GID: r.Config.Process.GID, Mode: 0o400}
}

// secretSink is a secret.Sink in the guest.
type secretSink struct{ *Resources }

func (s secretSink) Put(ctx context.Context, id string, value []byte) error {
	return s.Guest.Prepare(ctx, wire.Prepare{Files: []wire.File{s.secretFile(id, value)}})
}

func (s secretSink) Remove(ctx context.Context, id string) error {
	return s.Guest.Prepare(ctx, wire.Prepare{Remove: []string{path.Join(wire.SecretsDir, id)}})
}
