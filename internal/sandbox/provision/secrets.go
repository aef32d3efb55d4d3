package provision

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"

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
	return s.prepare(ctx, wire.Prepare{Files: []wire.File{s.secretFile(id, value)}})
}

func (s secretSink) Remove(ctx context.Context, id string) error {
	return s.prepare(ctx, wire.Prepare{Remove: []string{path.Join(wire.SecretsDir, id)}})
}

// prepare keeps track of the secrets that the guest has.
func (r *Resources) prepare(ctx context.Context, p wire.Prepare) error {
	r.delivering.Lock()
	defer r.delivering.Unlock()
	if r.inGuest == nil {
		r.inGuest = map[string]wire.File{}
	}
	for _, file := range p.Files {
		r.inGuest[file.Path] = file
	}
	if err := r.Guest.Prepare(ctx, p); err != nil {
		return err
	}
	for _, path := range p.Remove {
		delete(r.inGuest, path)
	}
	return nil
}

// Withdraw takes the secrets out of the guest for a capture, and with sync has it
// write its drives out. Whatever the error, putBack returns them; until then none is renewed.
func (r *Resources) Withdraw(ctx context.Context, sync bool) (putBack func(context.Context) error, err error) {
	r.delivering.Lock()
	if sync || len(r.inGuest) > 0 {
		err = r.Guest.Prepare(ctx, wire.Prepare{Remove: slices.Collect(maps.Keys(r.inGuest)), Sync: sync})
	}
	return func(ctx context.Context) error {
		defer r.delivering.Unlock()
		for _, file := range r.inGuest { // one by one, since renewed values may not fit one message
			if err := r.Guest.Prepare(ctx, wire.Prepare{Files: []wire.File{file}}); err != nil {
				return fmt.Errorf("putting the secrets back: %w", err)
			}
		}
		return nil
	}, err
}

// HasSecrets reports whether the guest was given any, or a server could have echoed one.
func (r *Resources) HasSecrets() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.options.Secrets) > 0 || r.hasInjected
}
