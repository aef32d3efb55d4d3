package registry

import (
	"fmt"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// Two kinds of tag are ours: build-<time>-<digest>, which never moves, and
// those of signatures, spelled as cosign spells them.

const (
	buildTimeLayout = "20060102T150405.000Z"
	shortDigest     = 12
)

func buildTag(pushed time.Time, d digest.Digest) string {
	return "build-" + pushed.UTC().Format(buildTimeLayout) + "-" + d.Encoded()[:shortDigest]
}

// parseBuildTag returns when a build was pushed, and its digest's first digits.
func parseBuildTag(tag string) (pushed time.Time, short string, ok bool) {
	rest, ok := strings.CutPrefix(tag, "build-")
	stamp, short, _ := strings.Cut(rest, "-")
	pushed, err := time.Parse(buildTimeLayout, stamp)
	return pushed, short, ok && err == nil && len(short) == shortDigest
}

// findBuildTag returns the first of tags that is a build tag of d, if any.
func findBuildTag(tags []string, d digest.Digest) string {
	for _, tag := range tags {
		if _, short, ok := parseBuildTag(tag); ok && short == d.Encoded()[:shortDigest] {
			return tag
		}
	}
	return ""
}

// signatureTag holds the signatures of subject.
func signatureTag(subject digest.Digest) string { return referrersTag(subject) + ".sig" }

// referrersTag lists what else is attached to subject, such as cosign's bundles.
func referrersTag(subject digest.Digest) string { return "sha256-" + subject.Encoded() }

// subjectOf returns the manifest that a tag is attached to, if any.
func subjectOf(tag string) (digest.Digest, bool) {
	rest, ok := strings.CutPrefix(tag, "sha256-")
	hex, _, _ := strings.Cut(rest, ".")
	d := digest.NewDigestFromEncoded(digest.SHA256, hex)
	return d, ok && backend.CheckDigest(d) == nil
}

func checkMovable(tag string) error {
	if _, _, ok := parseBuildTag(tag); ok {
		return fmt.Errorf("%w: %s is the tag of one build, and never moves: choose another", ErrConflict, tag)
	}
	if _, ok := subjectOf(tag); ok {
		return fmt.Errorf("%w: tags such as %s hold signatures: choose another", ErrConflict, tag)
	}
	return CheckTag(tag)
}
