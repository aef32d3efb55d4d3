package supervisor

import (
	"context"
	"path"
	"strings"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// keptSecrets is how many of the latest values are masked.
const keptSecrets = 256

// secretFile returns the file that holds a value, and remembers to mask it.
func (s *supervisor) secretFile(id string, value []byte) wire.File {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.secrets = append(s.secrets[max(0, len(s.secrets)-keptSecrets+1):], string(value))
	owner := s.spec.Bundle.Config.Process
	return wire.File{Path: path.Join(wire.SecretsDir, id), Data: value, UID: owner.UID, GID: owner.GID, Mode: 0o400}
}

// mask hides the sandbox's secrets in guest output that is reported or recorded.
// It goes line by line, since consoles change line ends and messages indent.
func (s *supervisor) mask(text string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, value := range s.secrets {
		for line := range strings.Lines(value) {
			if line = strings.TrimSpace(line); len(line) >= 4 {
				text = strings.ReplaceAll(text, line, "***")
			}
		}
	}
	return text
}

// secretSink is a secret.Sink in the guest.
type secretSink struct{ *supervisor }

func (s secretSink) Put(ctx context.Context, id string, value []byte) error {
	return s.machine.Guest.Prepare(ctx, wire.Prepare{Files: []wire.File{s.secretFile(id, value)}})
}

func (s secretSink) Remove(ctx context.Context, id string) error {
	return s.machine.Guest.Prepare(ctx, wire.Prepare{Remove: []string{path.Join(wire.SecretsDir, id)}})
}
