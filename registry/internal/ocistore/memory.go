package ocistore

import (
	"slices"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// maxRemembered bounds the manifests that a store holds on to, in bytes.
const maxRemembered = 8 << 20

// memory has the manifests that were read or written lately. It never says what
// a tag names, or that a manifest exists: only the registry does.
type memory struct {
	mu        sync.Mutex
	manifests map[digest.Digest]backend.Manifest
	names     map[string]bool // tags and digests
	size      int
}

// Remember notes that a tag or digest may name m, so that a HEAD can confirm it.
func (s *Store) Remember(tagOrDigest string, m backend.Manifest) {
	k := &s.known
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.manifests == nil || k.size > maxRemembered {
		k.manifests, k.names, k.size = map[digest.Digest]backend.Manifest{}, map[string]bool{}, 0
	}
	if _, ok := k.manifests[m.Digest]; !ok {
		m.Data = slices.Clone(m.Data) // the original is the caller's
		k.manifests[m.Digest], k.size = m, k.size+len(m.Data)
	}
	k.names[tagOrDigest], k.names[string(m.Digest)] = true, true
}

func (k *memory) worthAsking(tagOrDigest string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.names[tagOrDigest]
}

func (k *memory) get(d digest.Digest) (backend.Manifest, bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	m, ok := k.manifests[d]
	m.Data = slices.Clone(m.Data)
	return m, ok
}
