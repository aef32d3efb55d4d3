package registry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// Mirror is a store that holds copies of another's repositories, such as a
// pull-through cache. It is only read, and trusted no more than the network.
type Mirror struct {
	// Origin is the start of the references that it serves, up to a slash:
	// "registry.example.com" or "s3://bucket/prefix". If it is empty, it is the
	// host of any OCI reference.
	Origin string
	// Location takes the place of Origin: "127.0.0.1:5000",
	// "http://cache.internal/proxy", "s3://nearby" or "file:///mnt/templates".
	Location string
	// Headers are added to each request to it.
	Headers map[string]string
}

// Validate says what is wrong with the mirror's origin or location.
func (m Mirror) Validate() error {
	for i, prefix := range []string{m.Location, m.Origin} {
		if _, err := under(prefix, "name"); err != nil && (i == 0 || prefix != "") {
			return fmt.Errorf("mirror: %q must be HOST[/PATH], s3://BUCKET[/PREFIX] or file:///DIR", prefix)
		}
	}
	return nil
}

// under is the reference to rest, below prefix.
func under(prefix, rest string) (Ref, error) {
	return parseRef(strings.TrimSuffix(strings.TrimSpace(prefix), "/") + "/" + rest)
}

// rewrite returns ref's place in the mirror, if the mirror serves it.
func (m Mirror) rewrite(ref Ref) (Ref, bool) {
	ref = ref.canonical()
	if ref.isDockerHub() && !strings.Contains(ref.path, "/") {
		ref.path = "library/" + ref.path
	}
	rest, ok := ref.path, ref.isRegistry()
	if m.Origin != "" {
		origin, _ := under(m.Origin, "name") // spelled as Repository spells it
		rest, ok = strings.CutPrefix(ref.Repository(), strings.TrimSuffix(origin.canonical().Repository(), "name"))
	}
	mirrored, err := under(m.Location, rest)
	return mirrored, ok && err == nil
}

const (
	// A mirror that fails is left alone for a while, so that each read does not
	// pay to learn it again.
	mirrorRest = 30 * time.Second
	// Asking the next one is cheap, so a silent mirror gets less patience.
	mirrorStallTimeout = 5 * time.Second
	// How often the origin is asked for a tag before a mirror's answer will do.
	tagAttempts = 3
)

type mirror struct {
	ref      Ref
	backend  backend.Backend
	log      *slog.Logger
	failedAt atomic.Pointer[time.Time]
}

func openMirrors(ref Ref, opts Options) ([]*mirror, error) {
	var mirrors []*mirror
	opts.StallTimeout = min(opts.StallTimeout, mirrorStallTimeout)
	for _, m := range opts.Mirrors {
		if err := m.Validate(); err != nil {
			return nil, err
		}
		mirrored, ok := m.rewrite(ref)
		if !ok {
			continue
		}
		opts.Headers = m.Headers
		b, err := openBackend(mirrored, opts)
		if err != nil {
			return nil, fmt.Errorf("mirror %s: %w", m.Location, err)
		}
		mirrors = append(mirrors, &mirror{ref: mirrored, backend: b, log: logging.New(opts.Logf)})
	}
	return mirrors, nil
}

func (m *mirror) resting() bool {
	at := m.failedAt.Load()
	return at != nil && time.Since(*at) < mirrorRest
}

func (m *mirror) failed(ctx context.Context, err error) {
	if ctx.Err() != nil || errors.Is(err, ErrNotFound) || m.resting() {
		return
	}
	m.failedAt.Store(new(time.Now()))
	m.log.Warn(fmt.Sprintf("mirror %s: %v; passing over it for %v", m.ref.Repository(), err, mirrorRest))
}

// askMirrors returns the first answer that a mirror gives, and that mirror.
func (r *repository) askMirrors(ctx context.Context, tagOrDigest string) (backend.Manifest, *mirror) {
	for _, mirror := range r.mirrors {
		if mirror.resting() {
			continue
		}
		m, err := mirror.backend.ReadManifest(ctx, tagOrDigest)
		if err == nil {
			return m, mirror
		}
		mirror.failed(ctx, err)
	}
	return backend.Manifest{}, nil
}

func (r *repository) mirroredManifest(ctx context.Context, d digest.Digest) (backend.Manifest, error) {
	if m, mirror := r.askMirrors(ctx, string(d)); mirror != nil {
		return m, nil
	}
	return r.recalledManifest(ctx, string(d))
}

// mirroredTag asks the origin first: tags move, and a mirror may be behind.
func (r *repository) mirroredTag(ctx context.Context, tag string) (backend.Manifest, error) {
	impatient := r.origin()
	impatient.opts.Attempts = min(r.opts.Attempts, tagAttempts)
	m, err := impatient.recalledManifest(ctx, tag)
	// In a closed network the origin has no address, or a firewall answers for it.
	if err == nil || errors.Is(err, ErrNotFound) || ctx.Err() != nil {
		return m, err
	}
	if m, mirror := r.askMirrors(ctx, tag); mirror != nil {
		r.log.Warn(fmt.Sprintf("%v; using the tag in mirror %s, which may be out of date", err, mirror.ref.Repository()))
		return m, nil
	}
	return r.originManifest(ctx, tag)
}
