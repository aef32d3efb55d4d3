package registry

import (
	"context"
	"fmt"
	"strings"

	"github.com/opencontainers/go-digest"
)

// minDigestPrefix is the fewest digits that may stand for a digest.
const minDigestPrefix = 4

// digestPrefix returns the digits of a digest that may have been cut short.
func digestPrefix(s string) (hex string, ok bool) {
	hex = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s)), "sha256:")
	return hex, len(hex) >= minDigestPrefix && len(hex) <= 64 && only(hex, digits+"abcdef")
}

// ResolveRef is ParseRef for what people type: a digest may lack its "sha256:",
// and be cut short as listings show it. Only then is the store asked, for the
// one build whose digest starts so. If there are more, the error is ErrBadRef.
func ResolveRef(ctx context.Context, s string, opts Options) (Ref, error) {
	at := strings.LastIndexByte(s, '@')
	hex, ok := digestPrefix(s[at+1:])
	if at < 0 || !ok {
		return ParseRef(s)
	}
	ref, err := ParseRef(s[:at] + "@sha256:" + hex + strings.Repeat("0", 64-len(hex)))
	if err != nil {
		return ParseRef(s) // whose error quotes what was typed
	}
	if len(hex) == 64 {
		return ref, nil
	}
	store, err := Open(ctx, ref, opts)
	if err != nil {
		return Ref{}, err
	}
	if ref.Digest, err = store.repository().origin().expand(ctx, hex); err != nil {
		return Ref{}, err
	}
	return ref, nil
}

// expand returns the digest that starts with hex, of a manifest that a tag leads to.
func (r *repository) expand(ctx context.Context, hex string) (digest.Digest, error) {
	all, err := r.catalog(ctx, func(t tagged) bool {
		_, short, isBuild := parseBuildTag(t.tag)
		return t.isNamed() || isBuild && (strings.HasPrefix(short, hex) || strings.HasPrefix(hex, short))
	})
	if err != nil {
		return "", err
	}
	matches := digestSet{}
	for _, t := range all {
		if t.damage != nil {
			continue
		}
		for _, m := range t.graph.manifests {
			if strings.HasPrefix(m.Digest.Encoded(), hex) {
				matches.add(m.Digest)
			}
		}
	}
	found := matches.list()
	switch len(found) {
	case 0:
		return "", fmt.Errorf("%s@%s: %w: no build's digest starts so", r.ref.Repository(), hex, ErrNotFound)
	case 1:
		return found[0], nil
	}
	return "", fmt.Errorf("%w: %s@%s is ambiguous: give more digits, to tell %s from %s", ErrBadRef, r.ref.Repository(), hex, found[0], found[1])
}
