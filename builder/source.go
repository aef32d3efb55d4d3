package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"golang.org/x/crypto/ssh/agent"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile"
	"github.com/sbxkit/sbxkit/builder/internal/sshagent"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/image"
)

// source is the image that a template is made of: one that exists, or one that
// a Dockerfile makes.
type source struct {
	// name and digest are those of the image, or of the Dockerfile's base.
	name, digest string
	// key changes whenever the image would.
	key      string
	image    *image.Image                    // nil until the Dockerfile has run
	settings dockerspec.DockerOCIImageConfig // the image's
	plan     *dockerfile.Build               // nil without a Dockerfile

	agents []*sshagent.Agent

	// An image downloads its layers under the context that it was opened with,
	// so that context lasts for several stages.
	ctx    context.Context
	cancel context.CancelFunc
}

func newSource(ctx context.Context) *source {
	s := new(source)
	s.ctx, s.cancel = context.WithCancel(ctx)
	return s
}

// bound ends the source's downloads with ctx, until stop is called.
func (s *source) bound(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, s.cancel)
}

func (s *source) close() {
	s.cancel()
	if s.plan != nil {
		s.plan.Close()
	}
	for _, lent := range s.agents {
		lent.Close()
	}
}

func dockerfileOptions(r *recipe.Recipe, opts Options) dockerfile.Options {
	args := map[string]string{}
	maps.Copy(args, r.Args)
	maps.Copy(args, opts.BuildArgs)
	return dockerfile.Options{
		File: r.Dockerfile, Context: r.Context, Target: cmp.Or(opts.Target, r.Target), From: opts.From, BuildArgs: args,
		Contexts: opts.Contexts, Secrets: opts.Secrets, NoCache: opts.NoCache, Network: opts.network(), StepTimeout: opts.StepTimeout,
	}
}

func classifySource(err error) error {
	if errors.Is(err, dockerfile.ErrInvalid) || errors.Is(err, image.ErrPlatform) {
		return mark(err, ErrInvalid)
	}
	if _, ok := errors.AsType[*redact.LeakError](err); ok { // in a step's layer
		return mark(err, ErrGate)
	}
	return err
}

func (b *build) imageCache() string { return filepath.Join(b.cacheDir, "images") }

func (b *build) openSource(ctx context.Context) (err error) {
	s := b.source
	defer s.bound(ctx)()
	if b.recipe.Dockerfile != "" {
		return classifySource(b.planDockerfile())
	}
	options := image.Options{CacheDir: b.imageCache(), Registry: b.stores.images}
	if s.name = b.opts.From; s.name == "" {
		s.name, options.BaseDir = b.recipe.From, b.recipe.Dir()
	}
	if s.image, err = image.Open(s.ctx, s.name, options); err != nil {
		return classifySource(err)
	}
	if s.settings, err = s.image.Settings(); err != nil {
		return fmt.Errorf("image %s: %w", s.name, err)
	}
	s.digest, s.key = s.image.Digest, s.image.Digest
	if len(b.opts.Secrets) > 0 {
		b.warn("only a Dockerfile's RUN steps get secrets, and this recipe has none: the template is only searched for them")
	}
	return nil
}

func (b *build) planDockerfile() (err error) {
	s, options := b.source, dockerfileOptions(b.recipe, b.opts)
	options.CacheDir, options.ImageCacheDir, options.Log = filepath.Join(b.cacheDir, "dockerfile"), b.imageCache(), b.log
	options.SSH = map[string]agent.Agent{}
	for id, paths := range b.opts.SSH {
		lent, err := sshagent.Open(paths)
		if err != nil {
			return invalidf("--ssh %s: %w", id, err)
		}
		s.agents, options.SSH[id] = append(s.agents, lent), lent
	}
	options.Registry, options.Boot = b.stores.images, b.bootSpec
	options.OnFailure = func(ctx context.Context, m *machine.Machine, failed guest.Command) {
		b.offerShell(ctx, m.Guest, failed, errors.New("the step failed"))
	}
	remote := func(ref registry.Ref) (dockerfile.Remote, error) {
		store, err := b.stores.writing(b.opts.CacheTo).open(s.ctx, ref)
		return dockerfile.Remote{Store: store, Tag: ref.TagOrDigest()}, err
	}
	options.CacheFrom = make([]dockerfile.Remote, len(b.opts.CacheFrom))
	for i, ref := range b.opts.CacheFrom {
		if options.CacheFrom[i], err = remote(ref); err != nil {
			return err
		}
	}
	if isSet(b.opts.CacheTo) {
		options.CacheTo = new(dockerfile.Remote)
		if *options.CacheTo, err = remote(b.opts.CacheTo); err != nil {
			return err
		}
	}
	if s.plan, err = dockerfile.Plan(s.ctx, options); err != nil {
		return err
	}
	s.name, s.digest = s.plan.Base()
	s.key, s.settings = s.plan.Key(), s.plan.Settings()
	return nil
}

// makeImage runs the Dockerfile, if there is one.
func (b *build) makeImage(ctx context.Context) error {
	s := b.source
	if s.plan == nil {
		return nil
	}
	return b.stage(ctx, "dockerfile", 0, func(_ context.Context, stage *Stage) error {
		built, steps, err := s.plan.Run(s.ctx)
		cached := 0
		for _, step := range steps {
			b.result.Steps = append(b.result.Steps, Step(step))
			if step.Cached {
				cached++
			}
		}
		s.image, stage.Note = built, fmt.Sprintf("%d of %d steps cached", cached, len(steps))
		return classifySource(err)
	})
}
