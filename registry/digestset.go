package registry

import (
	"maps"
	"slices"

	"github.com/opencontainers/go-digest"
)

type digestSet map[digest.Digest]bool

// add reports whether d is new.
func (s digestSet) add(d digest.Digest) bool {
	isNew := !s[d]
	s[d] = true
	return isNew
}

func (s digestSet) list() []digest.Digest { return slices.Sorted(maps.Keys(s)) }
