package builds

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const (
	buildTimeout = time.Hour
	readyTimeout = 10 * time.Minute
	// startTime is what a start command gets when nothing says that it is ready.
	startTime = "20"
	// watchInterval is how often a build's use of the disk is looked at.
	watchInterval = 2 * time.Second
	recipePath    = "template"
	// e2bBase is the image of an SDK's template that names none. Here it means the template "base".
	e2bBase = "e2bdev/base"
)

// job is one run of a build.
type job struct {
	*Builds
	tenant *tenant.Tenant
	build  *build
	spec   spec
	alone  bool

	// A job has an image, or else a template.
	image    name.Reference
	login    authn.Authenticator
	template service.Template
	parent   snapshotfmt.Config

	file *dockerfile
}

// stopped is a reason to end a build that its caller may read.
type stopped struct{ error }

// check finds what it can before the build takes a turn.
func (j *job) check(ctx context.Context) (err error) {
	if j.spec.FromImage == e2bBase && j.spec.FromTemplate == "" {
		j.spec.FromImage, j.spec.FromTemplate = "", "base"
	}
	switch {
	case (j.spec.FromImage == "") == (j.spec.FromTemplate == ""):
		return badRequest("a build has one of fromImage and fromTemplate")
	case j.spec.FromTemplate != "":
		j.template, err = j.Service.Find(ctx, j.tenant, j.spec.FromTemplate)
	default:
		if j.image, err = parseImage(j.spec.FromImage); err == nil {
			j.login, err = j.spec.FromImageRegistry.authenticator()
		}
	}
	if err != nil {
		return err
	}
	if _, err := translate(j.spec, "", j.build.id); err != nil {
		return badRequest("%v", err)
	}
	for i, step := range j.spec.Steps {
		if strings.EqualFold(step.Type, "COPY") && !j.hasUpload(j.tenant, step.FilesHash) {
			return badRequest("step %d: its files have not been uploaded", i+1)
		}
	}
	return nil
}

func (j *job) run() {
	ctx, cancel := context.WithTimeoutCause(j.ctx, buildTimeout, stopped{fmt.Errorf("the build did not end within %v", buildTimeout)})
	defer cancel()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	j.makeRoom()
	j.background.Go(func() { stop(j.watch(ctx)) })
	var why *reason
	if err := j.make(ctx); err != nil {
		why = j.explain(cmp.Or(context.Cause(ctx), err))
	}
	j.build.finish(why)
}

// makeRoom empties a cache that has half of what its tenant may store.
func (j *job) makeRoom() {
	if dir := j.cacheDir(j.tenant.ID); j.alone && diskUse(dir) > j.tenant.Limits.Stored/2 {
		j.build.logf("emptying this key's cache of steps, which is full")
		j.removeAll(dir)
	}
}

// watch returns why the build must end.
func (j *job) watch(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(watchInterval):
		}
		if _, err := j.Keys.Find(j.tenant.ID); errors.Is(err, tenant.ErrUnknown) {
			return stopped{err}
		} else if diskUse(j.cacheDir(j.tenant.ID)) > j.tenant.Limits.Stored {
			return stopped{fmt.Errorf("this key's builds take more than the %s of disk that it may store", units.FormatSize(j.tenant.Limits.Stored))}
		}
	}
}

func (j *job) make(ctx context.Context) error {
	base, err := j.fetchBase(ctx)
	if err != nil {
		return err
	}
	options, err := j.options(base)
	if err != nil {
		return err
	}
	defer os.Remove(options.Recipe.Dockerfile)
	result, err := builder.Build(ctx, options)
	if options.Push != (registry.Ref{}) || err != nil {
		j.untag(options.Tag)
	}
	if err != nil {
		return err
	}
	template := service.Template{ID: j.build.id, Ref: j.Service.TemplateRef(j.build.id), Names: fullNames(j.build.name, j.build.tags), Size: result.Size.Total}
	if err := j.record(ctx, j.tenant, template); err != nil {
		return err
	}
	j.build.logf("%s is ready, and takes %s", strings.Join(template.Names, ", "), units.FormatSize(template.Size))
	return nil
}

// untag leaves a build in the local store to the next prune.
func (j *job) untag(ref registry.Ref) {
	ctx := context.WithoutCancel(j.ctx)
	if err := j.Forget(ctx, ref.String()); err != nil && !errors.Is(err, registry.ErrNotFound) {
		j.Log.Warn("removing "+ref.String(), "error", err)
	}
}

// fetchBase returns the directory of the image that the build starts from.
func (j *job) fetchBase(ctx context.Context) (string, error) {
	if j.image != nil {
		dir, err := j.pull(ctx)
		if _, ours := errors.AsType[*os.PathError](err); err != nil && !ours {
			err = stopped{fmt.Errorf("pulling %s: %.1000w", j.image, err)}
		}
		return dir, err
	}
	j.build.logf("from the template %s", j.spec.FromTemplate)
	parent, err := j.Pull(ctx, j.template.Ref)
	if err != nil {
		return "", err
	}
	ref, err := registry.ParseRef(j.template.Ref)
	if err != nil {
		return "", err
	}
	j.parent, ref = *parent.Config, ref.WithDigest(digest.Digest(parent.Digest))
	return j.keepImage(ref.Digest.Encoded(), func(dir string) error {
		// The host has accepted it already.
		_, err := builder.WriteImage(ctx, ref, "oci:"+dir, builder.ImageOptions{CacheDir: j.cacheDir(j.tenant.ID), AllowEmulated: true, AllowOtherHost: true})
		return err
	})
}

// keepImage has write make an image's layout, unless the tenant has it already.
func (j *job) keepImage(digest string, write func(dir string) error) (string, error) {
	dir := filepath.Join(j.cacheDir(j.tenant.ID), "bases", digest)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	partial := dir + "." + j.build.id
	defer j.removeAll(partial)
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return "", err
	}
	if err := write(partial); err != nil {
		return "", err
	}
	if err := os.Rename(partial, dir); !errors.Is(err, os.ErrExist) { // another build was first
		return dir, err
	}
	return dir, nil
}

// options is the only place where a caller's words become a builder's options.
func (j *job) options(base string) (o builder.Options, err error) {
	user, cache := "", j.cacheDir(j.tenant.ID)
	if j.image == nil {
		user = cmp.Or(j.parent.Process.User, "root")
	}
	if j.file, err = translate(j.spec, user, j.build.id); err != nil {
		return o, stopped{err}
	}
	file, files := filepath.Join(cache, j.build.id+".Dockerfile"), j.uploadsDir(j.tenant.ID)
	if err := cmp.Or(os.MkdirAll(files, 0o700), os.WriteFile(file, j.file.text(), 0o600)); err != nil {
		return o, err
	}
	o = builder.Options{
		From: "oci:" + base, CacheDir: cache, NoCache: j.spec.Force, NoBase: true, VMM: j.VMM, Kernel: j.Kernel, Signer: j.Signer, Log: &progress{job: j},
		// An image's triggers could name a path of the host's, or another image.
		BuildArgs: map[string]string{"BUILDKIT_DISABLE_ONBUILD": "true", newlineArg: "\n"},
		Recipe: &recipe.Recipe{
			Path: recipePath, Name: "sbxgate", Dockerfile: file, Context: files,
			CPUs: j.build.cpus, Memory: j.build.memory, Shm: j.build.memory / 2, Disk: j.build.disk, Network: recipe.Network{Allow: j.Service.Allow()},
		},
	}
	j.setCommands(o.Recipe)
	if o.Tag, err = registry.ParseRef(j.Service.TemplateRef(j.build.id)); err == nil && !o.Tag.IsLocal() {
		o.Push = o.Tag
		o.Tag, err = registry.ParseRef(o.Push.Name() + ":" + o.Push.Tag)
	}
	return o, err
}

// setCommands keeps a parent's, but for those that run a file of its recipe, which no image has.
func (j *job) setCommands(r *recipe.Recipe) {
	inherit := func(c *snapshotfmt.Command) *recipe.Command {
		if c == nil || slices.ContainsFunc(c.Argv, func(word string) bool { return strings.Contains(word, "/run/sbx/recipe/") }) {
			return nil
		}
		return &recipe.Command{Argv: c.Argv, User: c.User, Timeout: c.Timeout}
	}
	probe := []string{"sleep", startTime}
	if r.Start, r.OnRestore = inherit(j.parent.Start), inherit(j.parent.OnRestore); j.spec.StartCmd != "" {
		r.Start = &recipe.Command{Argv: shell(j.spec.StartCmd)}
	} else if health := j.parent.Process.HealthCheck; health != nil {
		probe = health.Argv
	}
	if j.spec.ReadyCmd != "" {
		probe = shell(j.spec.ReadyCmd)
	}
	if r.Start != nil || j.spec.ReadyCmd != "" {
		r.Ready = &recipe.Ready{Command: &recipe.Command{Argv: probe}, Timeout: readyTimeout}
	}
}
