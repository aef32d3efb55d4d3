package sign

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ErrUntrusted means that no trusted key signed a template under its name.
var ErrUntrusted = errkind.ErrUntrusted

const evidenceVersion = 1

// Evidence is all that it takes to verify a template again with no store at
// hand. Keep it as JSON. Nothing in it is taken on trust.
type Evidence struct {
	Version    int         `json:"version"`
	Signatures []Signature `json:"signatures"`
	// Index is an index that lists the template, for signatures over that.
	Index []byte `json:"index,omitempty"`
	// Manifest is the template's, for signatures that give no name: they hold
	// for the name that the template was built with.
	Manifest []byte `json:"manifest,omitempty"`
}

// NewEvidence returns evidence that holds signatures.
func NewEvidence(signatures ...Signature) *Evidence {
	return &Evidence{Version: evidenceVersion, Signatures: signatures}
}

// Verify returns ErrUntrusted unless e shows that one of the keys signed the
// template d under name. Nil evidence shows nothing.
func (keys Keys) Verify(e *Evidence, name string, d digest.Digest) error {
	if e == nil || len(e.Signatures) == 0 {
		return fmt.Errorf("%w: it is not signed: sign it with sbxbuild sign", ErrUntrusted)
	}
	if e.Version != evidenceVersion {
		return fmt.Errorf("%w: its signatures are kept in format %d: pull it again", ErrUntrusted, e.Version)
	}
	reason := "none of the trusted keys signed it"
	for _, s := range e.Signatures {
		message := s.message()
		if !slices.ContainsFunc(keys, func(k PublicKey) bool { return k.verifies(message, s.Value) }) {
			continue
		}
		c, ok := s.claim()
		if !ok || c.digest != d && !e.lists(c.digest, d) {
			continue
		}
		if !c.named {
			c.name = e.builtName(d)
		}
		if c.name == name && name != "" {
			return nil
		}
		reason = fmt.Sprintf("it was signed as %q, not as %q", c.name, name)
	}
	return fmt.Errorf("%w: %s", ErrUntrusted, reason)
}

// lists reports whether e.Index has the digest index, and lists member.
func (e *Evidence) lists(index, member digest.Digest) bool {
	var parsed ocispec.Index
	return digest.FromBytes(e.Index) == index && json.Unmarshal(e.Index, &parsed) == nil &&
		slices.ContainsFunc(parsed.Manifests, func(desc ocispec.Descriptor) bool { return desc.Digest == member })
}

func (e *Evidence) builtName(d digest.Digest) string {
	m, err := snapshotfmt.ParseManifest(e.Manifest)
	if err != nil || m.Digest != d {
		return ""
	}
	return m.Template.Name
}
