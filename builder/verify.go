package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// VerifyOptions adjust Verify.
type VerifyOptions struct {
	// Home stands in for $SBX_HOME.
	Home string
	// Keys, if there are any, must have signed the template. The default is
	// those in the host's configuration.
	Keys   sign.Keys
	Limits Limits
	// Clones is how many are restored. The default is 3.
	Clones int
	// Allow is what on_restore and the check can reach. The default is nothing,
	// whatever the template suggests.
	Allow []string
	// AllowEmulated and AllowOtherHost lift the refusals that they do on a host.
	AllowEmulated, AllowOtherHost bool
	// Log gets progress and the check's output.
	Log io.Writer
}

// Verify proves that a stored template works. It pulls every blob into an
// empty cache, restores several clones, runs the check in each, and confirms
// that they differ in the kernel's randomness, hostname and machine id. Of a tag's variants
// it takes the one that this machine would run.
//
// If the template is at fault, the error wraps ErrGate. Once the work has
// begun, a Result is returned with an error too.
func Verify(ctx context.Context, ref registry.Ref, opts VerifyOptions) (*Result, error) {
	if err := cmp.Or(checkClones(opts.Clones, true), egress.Policy{Allow: opts.Allow}.Validate()); err != nil {
		return nil, mark(err, ErrInvalid)
	}
	j, err := newJob(ctx, opts.Home, "", opts.Log, nil)
	if err != nil {
		return nil, err
	}
	j.result.Ref = ref
	config := j.stores.config
	if len(opts.Keys) == 0 {
		if opts.Keys, err = sign.LoadKeys(config.Keys...); err != nil {
			return j.finish(err)
		}
	}
	overrides := platform.Overrides{AllowEmulated: opts.AllowEmulated || config.AllowEmulated, AllowOtherHost: opts.AllowOtherHost || config.AllowOtherHost}
	return j.finish(j.verify(ctx, ref, opts, overrides))
}

func (j *job) verify(ctx context.Context, ref registry.Ref, opts VerifyOptions, overrides platform.Overrides) error {
	j.openLog()
	var lease *cache.Lease
	var driver vmm.Driver
	overrides.Jail = j.stores.config.Jail
	err := j.stage(ctx, "pull", longStage, func(ctx context.Context, stage *Stage) (err error) {
		lease, err = j.pull(ctx, ref, opts, func(p snapshotfmt.Platform) (err error) {
			driver, err = platform.Match(j.dirs, p, overrides)
			return err
		})
		if errors.Is(err, platform.ErrIncompatible) {
			return err // this machine's fault, not the template's
		}
		stage.Note = "into an empty cache"
		return unfit(ctx, err)
	})
	if err != nil {
		return err
	}
	defer lease.Close()
	return j.stage(ctx, "verify", 0, func(ctx context.Context, stage *Stage) error {
		spec := launch.Spec{Driver: driver, Bundle: lease.Bundle, Digest: lease.Digest, HotFile: lease.HotFile, SpareDir: lease.SpareDir}
		spec.Options.Allow = opts.Allow
		if err := j.tryClones(ctx, spec, cmp.Or(opts.Clones, defaultClones), stage); err != nil {
			if suggested := lease.Bundle.Config.SuggestedAllow; len(suggested) > 0 && len(opts.Allow) == 0 {
				j.warn("the clones had no network, and the template suggests --allow for %q", suggested)
			}
			return unfit(ctx, err)
		}
		stage.Note = fmt.Sprintf("restored in %s", j.result.RestoreTime().Round(time.Millisecond))
		err := j.gateRestore(opts.Limits.MaxRestore)
		j.result.Verified = err == nil
		return err
	})
}

// pull reads all of a template from its store, as a new host would, and also
// the blobs that only builders read.
func (j *job) pull(ctx context.Context, ref registry.Ref, opts VerifyOptions, accept func(snapshotfmt.Platform) error) (*cache.Lease, error) {
	store, variants, err := j.stores.resolve(ctx, ref)
	if err != nil {
		return nil, err
	}
	variant, err := cache.Choose(variants, accept)
	if err != nil {
		return nil, err
	}
	if len(variants) > 1 {
		j.warn("of the tag's %d variants, only this machine's is verified: %s", len(variants), variant.Label())
	}
	if len(opts.Keys) > 0 {
		if _, err := registry.Verify(ctx, store, variant, opts.Keys); err != nil {
			return nil, err
		}
		j.result.Signed = true
	}
	if err := j.readMetadata(ctx, store, variant.Manifest, opts.Limits); err != nil {
		return nil, err
	}
	empty, config := j.dirs, j.stores.config
	empty.Cache, config.CacheSize = j.privateDirs().Cache, 0
	bar := j.bar("downloading")
	defer bar.Finish()
	return cache.Open(empty, config).Acquire(ctx, ref.WithDigest(variant.Digest), cache.Options{Accept: accept, Progress: bar.Update, Log: logging.New(j.log.Printf)})
}

func (j *job) readMetadata(ctx context.Context, store registry.Store, manifest []byte, limits Limits) error {
	if err := j.describe(ctx, store, manifest); err != nil {
		return err
	}
	if err := j.gateSize(limits.MaxSize); err != nil {
		return err
	}
	if err := whole(ctx, store, j.template.Manifest.Blobs()); err != nil {
		return err
	}
	if _, err := j.template.LoadBase(ctx); err != nil {
		return err
	}
	_, err := j.template.Inventory(ctx)
	return err
}

func (j *job) tryClones(ctx context.Context, spec launch.Spec, n int, stage *Stage) error {
	what := ""
	if check := spec.Bundle.Config.Check; check != nil {
		what = printable.Text(abridged(strings.Join(check.Argv, " ")))
	} else {
		j.warn("the template has no check, so it is proven only to restore")
	}
	identities := make([]identity, n)
	for i := range identities {
		err := j.withClone(ctx, "verify", spec, func(c *clone) (err error) {
			if identities[i], err = readIdentity(ctx, c.vm); err != nil {
				return err
			}
			return j.check(ctx, c, what, stage)
		})
		if err != nil {
			return err
		}
	}
	if shared := sharedTraits(identities); len(shared) > 0 {
		return j.gate("identity", false, "two clones have the same %s", strings.Join(shared, " and "))
	}
	return j.gate("identity", true, "%d clones differ in the kernel's randomness, hostname and machine-id; "+
		"not checked: generators that programs seeded before the snapshot, which repeat in every clone unless on_restore reseeds them", n)
}

// traits are what no two clones may share, and the files that show them.
var traits = [...]struct{ name, path string }{
	{"randomness", "/proc/sys/kernel/random/uuid"},
	{"hostname", "/proc/sys/kernel/hostname"},
	{"machine-id", "/etc/machine-id"},
}

// identity has a digest of each of traits.
type identity [len(traits)]digest.Digest

func readIdentity(ctx context.Context, v vm) (id identity, err error) {
	ctx, cancel := withDeadline(ctx, shortStage)
	defer cancel()
	for i, trait := range traits {
		value, err := v.ReadFile(ctx, trait.path, 4096)
		if err != nil {
			return id, fmt.Errorf("reading a clone's %s: %w", trait.name, v.explain(err))
		}
		id[i] = digest.FromBytes(value)
	}
	return id, nil
}

// sharedTraits names the traits in which any two identities agree.
func sharedTraits(identities []identity) (shared []string) {
	for i, trait := range traits {
		for n, id := range identities {
			if slices.ContainsFunc(identities[:n], func(other identity) bool { return other[i] == id[i] }) {
				shared = append(shared, trait.name)
				break
			}
		}
	}
	return shared
}
