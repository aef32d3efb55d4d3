// Package dockerfile builds a Dockerfile into an OCI image, without Docker.
//
// Plan turns the stages that the target needs into steps, and digests what each
// one reads. Run then takes each step's layer from the cache, or makes it: on
// the host for COPY, ADD and WORKDIR, and in a VM of its own for RUN.
package dockerfile

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"path/filepath"
	"runtime"
	"time"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/crypto/ssh/agent"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
	"github.com/sbxkit/sbxkit/rootfs"
)

const defaultStepTimeout = time.Hour

// Remote is a step cache in a store.
type Remote = stepcache.Remote

// Options describe a build. Lint needs only File.
type Options struct {
	File string
	// Context is the directory that COPY reads (default: File's).
	Context string
	// Contexts replace stages and images by name, each with a directory or an image.
	Contexts map[string]string
	// Target names the stage to build (default: the last).
	Target string
	// From replaces the image that the target starts from, wherever FROM names it.
	From      string
	BuildArgs map[string]string
	Secrets   map[string][]byte
	// SSH has the agents for ssh mounts by id. "default" is also for ADD.
	SSH map[string]agent.Agent

	// CacheDir holds the step cache, and ImageCacheDir the layers of base images.
	CacheDir, ImageCacheDir string
	NoCache                 bool
	CacheFrom               []Remote
	CacheTo                 *Remote

	// Registry says how to reach the registries of images.
	Registry registry.Options

	// Boot describes the VM of a RUN step, but for its directory, drives and
	// network. It is called only when a step has to run.
	Boot func() boot.Spec
	// Network is what RUN and ADD can reach.
	Network     egress.Config
	StepTimeout time.Duration
	// OnFailure is called when a RUN step has failed and its VM is still up.
	OnFailure func(context.Context, *machine.Machine, guest.Command)

	// Log gets progress and what RUN steps print. It must know the secrets.
	Log *buildlog.Log
}

// Build is a planned build.
type Build struct {
	*plan
	opts     Options
	secrets  *redact.Set
	contexts contexts
	cache    *stepcache.Cache
	runner   runner
	root     rootDrive
	// trees are the stages and images that steps have copied from.
	trees map[*state]files.Image
	// clones hold the files of Git repositories.
	clones []*rootfs.Tree
	// volumeReset says that NoCache has emptied the cache mounts already.
	volumeReset bool
}

// Plan reads the Dockerfile and all that goes into its steps. It starts no VM.
func Plan(ctx context.Context, opts Options) (*Build, error) {
	secrets := redact.New(opts.Secrets)
	if opts.Log == nil {
		opts.Log = buildlog.New(nil, secrets)
	}
	opts.StepTimeout = cmp.Or(opts.StepTimeout, defaultStepTimeout)
	b := &Build{opts: opts, secrets: secrets, trees: map[*state]files.Image{}}
	var err error
	b.plan, err = planFile(opts, func(name string, how image.Options) (*image.Image, error) {
		how.Registry = opts.Registry
		return image.Open(ctx, name, how)
	}, false)
	if err != nil {
		return nil, err
	}
	for _, warning := range b.warnings {
		b.logf("warning: %s", warning)
	}
	if b.contexts, err = openContexts(opts); err != nil {
		return nil, err
	}
	if b.cache, err = stepcache.Open(ctx, opts.CacheDir); err != nil {
		return nil, errors.Join(err, b.contexts.Close())
	}
	b.runner, b.root = &vmRunner{Options: opts, cache: b.cache}, rootDrive{cache: b.cache}
	if err := b.gather(ctx); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	for _, id := range b.secrets.TooShort() {
		b.logf("warning: the secret %s is under %d bytes, too short to be searched for in what is built", id, redact.MinLength)
	}
	return b, nil
}

// Key is a digest of everything that the image is made from, secrets apart.
func (b *Build) Key() string {
	config, _ := json.Marshal(b.target.config) // strings, lists and maps cannot fail
	return hash(b.target.files.planned, string(config))
}

// Settings returns those of the image that Run will make.
func (b *Build) Settings() dockerspec.DockerOCIImageConfig { return b.target.config }

// Base returns the name and digest of the image that the target starts from.
func (b *Build) Base() (name, digest string) { return b.baseName, b.baseDigest }

// Run carries out the steps. It returns a result for each one that it finished,
// also on failure. The image can be read until Close.
func (b *Build) Run(ctx context.Context) (*image.Image, []StepResult, error) {
	results, err := b.runSteps(ctx)
	if remote := b.opts.CacheTo; remote != nil && ctx.Err() == nil {
		err = errors.Join(err, b.cache.Export(ctx, *remote, err == nil))
	}
	if err != nil {
		return nil, results, err
	}
	platform := ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}
	built, err := image.New(ocispec.Image{Platform: platform}, b.target.files.layers)
	if err == nil {
		built, err = built.WithSettings(b.target.config)
	}
	return built, results, err
}

// Close frees the build's files.
func (b *Build) Close() error {
	for _, tree := range b.clones {
		tree.Close()
	}
	return errors.Join(b.contexts.Close(), b.cache.Close())
}

func (b *Build) logf(format string, args ...any) { b.opts.Log.Printf(format, args...) }

// identity tells this Dockerfile's notes and cache mounts from those of others.
func (b *Build) identity() string {
	file, _ := filepath.Abs(b.opts.File) // at worst, projects share notes
	return file
}
