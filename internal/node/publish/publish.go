// Package publish stores the capture of a running sandbox as an ordinary
// template, which inherits from the one that the sandbox came from.
package publish

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Capture is a sandbox as its supervisor saved it. Its files must not change
// until Publish has returned, and are free to afterwards.
type Capture struct {
	// Config is the template's, with what the sandbox changed and its Sandbox
	// record. Publish sets the name, the time, the files and the base.
	Config *snapshotfmt.Config
	// Pages holds the Changed ranges of memory, at their own offsets.
	Pages   string
	Changed []sparse.Range
	// Project is empty unless the guest has a project drive mounted.
	VMState, Scratch, Project string
	Template                  Template
}

// Template is what a sandbox was restored from.
type Template struct {
	// Ref is where it came from. That store may be down, or have pruned it.
	Ref    registry.Ref
	Digest digest.Digest
	// Bundle is its files: the cache's, a lazy start's, or links to them.
	Bundle snapshotfmt.Bundle
	// Dir, if set, has links to cache.ManifestFile and cache.IndexFile, for when
	// the cache has lost them.
	Dir string
}

// Options say where a snapshot goes. Only Ref is needed.
type Options struct {
	// Ref is a name in any kind of store. With no tag, the snapshot gets only that of its build.
	Ref registry.Ref
	// Previous is the sandbox's last snapshot under that name, if any.
	Previous digest.Digest
	// Secrets are searched for. Finding one is ErrSecret, unless IncludeSecrets is set.
	Secrets        *redact.Set
	IncludeSecrets bool
	Signer         *sign.PrivateKey
	// NoCache keeps the snapshot out of this host's cache, as for one that will
	// be resumed elsewhere.
	NoCache bool
	// Progress is told how many bytes of new pages have been compressed.
	Progress func(done, total int64)
}

// Result describes a stored snapshot. Sizes are in bytes.
type Result struct {
	// Ref is Options.Ref, or for one with no tag the snapshot's digest.
	Ref    registry.Ref
	Digest digest.Digest
	// Stored is what the snapshot adds to its template and its previous snapshot,
	// and Size is all that it needs.
	Stored, Size int64
	// Uploaded is what was sent, with any of the template that the store lacked.
	// Linked was mounted, copied on the server or hard-linked.
	Uploaded, Linked int64
}

// Publisher publishes a host's snapshots. It is safe for concurrent use.
type Publisher struct {
	dirs   home.Dirs
	config config.Config
	cache  *cache.Cache
	log    *slog.Logger
}

// New touches nothing on disk. The log may be nil.
func New(dirs home.Dirs, config config.Config, log *slog.Logger) *Publisher {
	return &Publisher{dirs, config, cache.Open(dirs, config), cmp.Or(log, logging.Discard)}
}

// Publish searches, packs and stores a capture, and moves the tag last. The
// snapshot owns every blob that it needs, so only its own removal frees them.
func (p *Publisher) Publish(ctx context.Context, c *Capture, opts Options) (*Result, error) {
	result, err := p.publish(ctx, c, &opts)
	if err != nil {
		return nil, fmt.Errorf("storing the snapshot as %s: %w", opts.Ref, diskspace.Explain(err))
	}
	return result, nil
}

// job is one Publish.
type job struct {
	*Publisher
	opts    *Options
	capture *snapshotfmt.Capture
	origin  *origin
	dst     registry.Store
}

func (p *Publisher) publish(ctx context.Context, c *Capture, opts *Options) (*Result, error) {
	j := &job{Publisher: p, opts: opts}
	var err error
	if j.capture, err = prepare(c, opts); err != nil {
		return nil, err
	}
	if j.dst, err = registry.Open(ctx, opts.Ref, p.config.Registry(p.dirs, p.log)); err != nil {
		return nil, err
	}
	if j.dst = j.dst.Origin(); opts.Ref.IsLocal() {
		// Unlike a build, it holds whatever its user did.
		dir := filepath.Join(p.dirs.Store(), opts.Ref.Name())
		if err := cmp.Or(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
			return nil, err
		}
	}
	j.origin = p.openOrigin(ctx, c.Template)
	defer j.origin.close()
	j.capture.Template = j.origin.files
	if j.capture.Project != "" && j.capture.Project == c.Template.Bundle.Project {
		j.capture.Project = j.origin.files.Project
	}

	result, manifest, err := j.store(ctx)
	if err != nil {
		j.dropLeftovers(ctx)
		return nil, err
	}
	if opts.NoCache {
		err = p.cache.Forget(result.Ref)
	} else {
		err = p.cache.AdoptCapture(ctx, result.Ref, manifest, j.capture, p.log)
	}
	if err != nil {
		p.log.Warn("the snapshot is stored, but not in this host's cache", "error", err)
	}
	return result, nil
}

// prepare refuses what must not be stored, before anything is.
func prepare(c *Capture, opts *Options) (*snapshotfmt.Capture, error) {
	if opts.Ref.Digest != "" {
		return nil, errkind.Invalid(errors.New("a snapshot's digest cannot be chosen: give NAME:TAG"))
	}
	config := *c.Config
	config.Name, config.Created = opts.Ref.Name(), time.Now().UTC().Truncate(time.Second)
	// With the template's inputs, it would pass for an unchanged build of its recipe.
	config.Provenance.Base, config.Provenance.Inputs = string(c.Template.Digest), ""
	capture := &snapshotfmt.Capture{Config: &config, Pages: c.Pages, VMState: c.VMState, Scratch: c.Scratch, Project: c.Project}
	for _, r := range c.Changed {
		if (r.Offset|r.Length)%snapshotfmt.PageSize != 0 {
			return nil, fmt.Errorf("the %d changed bytes at %d are not whole pages", r.Length, r.Offset)
		}
		capture.Changed = append(capture.Changed, snapshotfmt.Extent{File: snapshotfmt.FileMemory, Page: r.Offset / snapshotfmt.PageSize, Count: r.Length / snapshotfmt.PageSize})
	}

	files := &snapshotfmt.Bundle{Config: &config, Memory: c.Pages, VMState: c.VMState, Scratch: c.Scratch}
	if c.Project != c.Template.Bundle.Project { // or it is not new
		files.Project = c.Project
	}
	where, err := Search(opts.Secrets, files, append([]sparse.Range{}, c.Changed...))
	leak, found := errors.AsType[*redact.LeakError](err)
	switch {
	case found && !opts.IncludeSecrets:
		return nil, errkind.Invalid(fmt.Errorf("%w: the value of %q is in %s: pass --include-secrets to store it all the same", ErrSecret, leak.ID, where))
	case err != nil && !found:
		return nil, fmt.Errorf("searching %s for secrets: %w", where, err)
	}
	sandbox := *cmp.Or(config.Sandbox, new(snapshotfmt.Sandbox))
	sandbox.HoldsSecrets = sandbox.HoldsSecrets || found || holdsSecrets(c.Template.Bundle.Config)
	sandbox.Project = c.Project != ""
	config.Sandbox = &sandbox
	return capture, nil
}

func holdsSecrets(c *snapshotfmt.Config) bool {
	return c != nil && c.Sandbox != nil && c.Sandbox.HoldsSecrets
}

// store goes on without the template's store, if that fails half way.
func (j *job) store(ctx context.Context) (*Result, []byte, error) {
	upload := registry.NewUpload(ctx, j.dst)
	defer upload.Close(ctx)
	base, err := j.origin.base(ctx)
	if err != nil {
		return nil, nil, err
	}
	options := snapshotfmt.CaptureOptions{Base: base, Previous: j.previous(ctx), Progress: j.opts.Progress}
	for {
		var copies bool
		options.Missing = func(ctx context.Context, blobs []ocispec.Descriptor) ([]ocispec.Descriptor, error) {
			lacked, err := upload.Missing(ctx, blobs)
			if err != nil {
				return nil, err
			}
			lost, err := j.origin.missing(ctx, lacked)
			copies = len(lost) < len(lacked)
			return lost, err
		}
		packed, err := snapshotfmt.PackCapture(ctx, j.capture, upload, options)
		if err != nil {
			return nil, nil, err
		}
		// Other variants under the tag would be older states of the sandbox.
		how := registry.PublishOptions{Signer: j.opts.Signer, Replace: true, Own: true}
		if copies {
			how.From = []registry.Store{j.origin.store}
		}
		pushed, err := registry.Publish(ctx, j.dst, j.opts.Ref.Tag, packed.Manifest, how)
		if err == nil {
			return &Result{
				Ref: pushed.Ref, Digest: packed.Digest, Stored: packed.Stats.New - packed.Stats.Inventory, Size: packed.Stats.Total,
				Uploaded: upload.Uploaded() + pushed.Uploaded, Linked: pushed.Linked,
			}, packed.Manifest, nil
		}
		if !copies || ctx.Err() != nil || !cache.Unreachable(err) && !errors.Is(err, snapshotfmt.ErrCorrupt) {
			return nil, nil, err
		}
		j.origin.giveUp(err)
	}
}

// previous returns nil if there is none to inherit from.
func (j *job) previous(ctx context.Context) *snapshotfmt.Template {
	if j.opts.Previous == "" {
		return nil
	}
	manifest, err := j.dst.ReadManifest(ctx, string(j.opts.Previous))
	if err != nil {
		return nil
	}
	t, err := snapshotfmt.Open(ctx, j.dst, manifest)
	// Its packs would bring along a secret that the guest has wiped since.
	if err != nil || holdsSecrets(t.Config) && !holdsSecrets(j.capture.Config) {
		return nil
	}
	return t
}

// dropLeftovers takes what a failure left in the local store, where it may be
// what fills the disk. Elsewhere it serves a retry, until the next prune.
func (j *job) dropLeftovers(ctx context.Context) {
	if j.opts.Ref.IsLocal() {
		_, _ = registry.Prune(context.WithoutCancel(ctx), j.dst, registry.PruneOptions{KeepLast: math.MaxInt, Grace: -1}) // a later one does it otherwise
	}
}
