package host

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/overlay"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Fork returns count clones of the sandbox as it is now, all of them or none. The
// sandbox goes on, and its commands and connections do not notice.
//
// Each clone has a new identity, runs on_restore, and outlives its parent. It keeps
// the parent's variables, labels, allowlist, project and deadline, under what opts
// sets, and has no port, secret, injection or name but those in opts.
func (s *Sandbox) Fork(ctx context.Context, count int, opts StartOptions) ([]*Sandbox, error) {
	began := time.Now()
	opts, err := opts.Bind()
	switch {
	case err != nil:
		return nil, err
	case count < 1 || count > sandbox.MaxForks:
		return nil, fmt.Errorf("%w: a fork makes 1 to %d sandboxes, not %d", ErrInvalidOption, sandbox.MaxForks, count)
	case count > 1 && opts.Name+opts.State != "":
		return nil, fmt.Errorf("%w: %d forks cannot share a name or a state volume: fork them one by one, or use labels", ErrInvalidOption, count)
	}
	return s.fork(ctx, slices.Repeat([]StartOptions{opts}, count), began)
}

// ForkEach is Fork for clones that differ: it makes one for each of opts.
func (s *Sandbox) ForkEach(ctx context.Context, opts []StartOptions) (_ []*Sandbox, err error) {
	began, bound := time.Now(), make([]StartOptions, len(opts))
	if len(opts) < 1 || len(opts) > sandbox.MaxForks {
		return nil, fmt.Errorf("%w: a fork makes 1 to %d sandboxes, not %d", ErrInvalidOption, sandbox.MaxForks, len(opts))
	}
	for i := range opts {
		if bound[i], err = opts[i].Bind(); err != nil {
			return nil, err
		}
	}
	return s.fork(ctx, bound, began)
}

func (s *Sandbox) fork(ctx context.Context, opts []StartOptions, began time.Time) ([]*Sandbox, error) {
	driver, err := platform.Driver(s.inner.Driver())
	if err != nil {
		return nil, err
	}
	if config, unknown := s.Config(ctx); unknown == nil { // a paused one is checked below
		if err := s.host.checkRoom(ctx, driver, config, len(opts)); err != nil {
			return nil, fmt.Errorf("forking %s: %w", s.ID(), err)
		}
	}
	forks := make([]*Sandbox, len(opts))
	err = s.save(ctx, control.Save{Copies: true}, func(c *capture.Capture) error {
		inherited := StartOptions{Allow: c.Options.Allow, AuditLog: c.Options.AuditLog, Labels: c.Options.Labels, OnTTL: c.Options.OnTTL, TTL: c.Options.TTL}
		var left time.Duration
		if c.Config.Sandbox.Paused {
			if driver, err = s.host.matchPaused(c); err != nil {
				return err
			}
			if err := s.host.checkRoom(ctx, driver, c.Config, len(opts)); err != nil {
				return err
			}
		} else if !c.Expires.IsZero() {
			left = max(time.Until(c.Expires), time.Second)
		}
		parent, err := s.host.openParent(ctx, c)
		if err != nil {
			return err
		}
		defer parent.close()
		var starting errgroup.Group
		for i := range forks {
			starting.Go(func() (err error) {
				spec := launch.Spec{Driver: driver, Options: over(inherited, opts[i]), Began: began}
				if opts[i].TTL == 0 {
					spec.FirstTTL = left
				}
				forks[i], err = parent.start(ctx, s.Info(), spec)
				return err
			})
		}
		return starting.Wait()
	})
	for i, fork := range forks {
		if err == nil {
			err = fork.release(opts[i].Ephemeral)
		}
	}
	if err != nil {
		for _, fork := range slices.DeleteFunc(forks, func(s *Sandbox) bool { return s == nil }) {
			_ = fork.Stop(context.WithoutCancel(ctx)) // its tether would end it too
		}
		return nil, fmt.Errorf("forking %s: %w", s.ID(), err)
	}
	return forks, nil
}

// over returns opts, with what it leaves out taken from kept.
func over(kept, opts StartOptions) StartOptions {
	if opts.Allow == nil {
		opts.Allow = kept.Allow
	}
	if opts.Inject == nil {
		opts.Inject = kept.Inject
	}
	if opts.Ports == nil {
		opts.Ports = kept.Ports
	}
	opts.Secrets = slices.Concat(slices.DeleteFunc(slices.Clone(kept.Secrets), func(old Secret) bool {
		return slices.ContainsFunc(opts.Secrets, func(given Secret) bool { return given.ID == old.ID })
	}), opts.Secrets)
	labels := map[string]string{}
	maps.Copy(labels, kept.Labels)
	maps.Copy(labels, opts.Labels)
	opts.Labels, opts.Name, opts.State = labels, cmp.Or(opts.Name, kept.Name), cmp.Or(opts.State, kept.State)
	opts.AuditLog, opts.TTL, opts.OnTTL = cmp.Or(opts.AuditLog, kept.AuditLog), cmp.Or(opts.TTL, kept.TTL), cmp.Or(opts.OnTTL, kept.OnTTL)
	return opts
}

// save captures the sandbox in a directory that lasts while use runs.
func (s *Sandbox) save(ctx context.Context, save control.Save, use func(*capture.Capture) error) error {
	temp, err := capture.NewTemp(s.host.dirs)
	if err != nil {
		return err
	}
	defer temp.Close()
	save.Dir = temp.Dir
	return s.inner.Save(ctx, save, use)
}

// templateOf returns the files of a capture's template: its own, with no Hold, or
// else the cache's.
func (h *Host) templateOf(ctx context.Context, c *capture.Capture) (*cache.Lease, error) {
	if dir, ok := capture.TemplateDir(c.Dir); ok {
		return &cache.Lease{Bundle: *snapshotfmt.BundleIn(dir, c.Template.Config), Dir: dir, HotFile: filepath.Join(dir, capture.HotFile)}, nil
	}
	lease, _, err := h.acquire(ctx, c.Template.Ref, cache.Options{Lazy: true, NoFill: true, NoRecord: true, AnyPlatform: true})
	return lease, err
}

// parent is a capture that sandboxes are restored from. They share one memory file.
type parent struct {
	*capture.Capture
	host   *Host
	memory *overlay.View
}

func (h *Host) openParent(ctx context.Context, c *capture.Capture) (*parent, error) {
	template, err := h.templateOf(ctx, c)
	if err != nil {
		return nil, err
	}
	defer template.Close()
	memory, err := overlay.Open(ctx, overlay.Spec{
		Dir: filepath.Join(h.dirs.Views(), rand.Text()), Base: template.Bundle.Memory, Pages: c.Bundle().Memory, Changed: c.Changed,
		Keep: []*os.File{template.Hold, template.Watch}, HotFile: template.HotFile,
	})
	return &parent{c, h, memory}, err
}

func (p *parent) close() { _ = p.memory.Close() } // a sweep removes what is left

// start fills in spec, and returns a sandbox that ends with this process until it is released.
func (p *parent) start(ctx context.Context, from SandboxInfo, spec launch.Spec) (*Sandbox, error) {
	template, err := p.host.templateOf(ctx, p.Capture)
	if err != nil {
		return nil, err
	}
	defer template.Close()
	memory, err := p.memory.Share(ctx)
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	spec.Dirs, spec.Executable, spec.Template, spec.Digest = p.host.dirs, p.host.supervisor, from.Template, from.Digest
	spec.Parent, spec.Origin, spec.Bundle = p.Capture, p.Template, p.Bundle()
	spec.Authorities, spec.Node = p.Authorities, p.host.nodeFor(spec.Driver)
	spec.Bundle.Memory, spec.Bundle.Rootfs = memory.Path, template.Bundle.Rootfs
	if spec.Hold, spec.Watch = template.Hold, cmp.Or(memory.Watch, template.Watch); template.Hold != nil {
		spec.Entry = template.Dir
	}
	inner, err := launch.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	return &Sandbox{p.host, inner}, nil
}
