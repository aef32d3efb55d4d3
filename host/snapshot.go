package host

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/publish"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// Snapshot stores the sandbox as a template, which holds only the pages that its
// own template lacks. The sandbox goes on, and its commands and connections do not
// notice. Its variables are part of the snapshot; its ports, allowlist and secrets are not.
func (s *Sandbox) Snapshot(ctx context.Context, opts SnapshotOptions) (Snapshot, error) {
	if opts.Tag == "" && opts.Push == "" {
		opts.Tag = "sandbox-" + s.ID()
	}
	result, err := s.store(ctx, control.Save{Copies: true}, opts)
	if err != nil {
		return result, fmt.Errorf("taking a snapshot of %s: %w", s.ID(), err)
	}
	return result, nil
}

// Pause saves the sandbox with the user's data, and ends its VMM and supervisor.
// Once it has returned, that survives a power cut and the loss of the cache. If
// opts names a place, the sandbox is also stored there, for another host to resume.
// After an error, it runs on. Pausing one that is paused only stores it.
func (s *Sandbox) Pause(ctx context.Context, opts SnapshotOptions) (Snapshot, error) {
	err := s.fillTemplate(ctx)
	var result Snapshot
	if err == nil {
		result, err = s.store(ctx, control.Save{Pause: true, Copies: opts.Tag != ""}, opts)
	}
	if err != nil {
		return result, fmt.Errorf("pausing %s: %w", s.ID(), err)
	}
	return result, nil
}

// fillTemplate pulls the rest of a lazily started sandbox's template, or one that
// the cache has lost. A supervisor reaches no store.
func (s *Sandbox) fillTemplate(ctx context.Context) error {
	origin, source := filepath.Join(s.host.dirs.Sandboxes(), s.ID(), state.OriginDir), s.inner.Source()
	if _, ok := capture.TemplateDir(origin); ok || source == "" || s.host.broken != nil || !s.inner.Alive() {
		return nil //nolint:nilerr // without a configuration, the supervisor says if the template is not whole
	}
	lease, _, err := s.host.acquire(ctx, source, cache.Options{NoRecord: true, AnyPlatform: true})
	if err != nil {
		return fmt.Errorf("a paused sandbox needs all of its template: %w", err)
	}
	return lease.Close()
}

func (s *Sandbox) store(ctx context.Context, save control.Save, opts SnapshotOptions) (result Snapshot, err error) {
	var places []registry.Ref
	for i, text := range []string{opts.Tag, opts.Push} {
		if text == "" {
			continue
		}
		ref, err := parseRef(text)
		switch {
		case err != nil:
			return result, err
		case ref.Digest != "":
			return result, fmt.Errorf("%w: %s names a digest, which a snapshot cannot choose: give a tag", ErrInvalidOption, text)
		case i == 0 && !ref.IsLocal():
			return result, fmt.Errorf("%w: the tag %s is in a store: use --push for that", ErrInvalidOption, text)
		}
		ref.Tag = ref.TagOrDigest()
		places = append(places, ref)
	}
	if len(places) > 0 && s.host.broken != nil {
		return result, s.host.broken
	}
	var signer *sign.PrivateKey
	if opts.SignKey != "" {
		password, _ := sign.EnvPassword()
		if signer, err = sign.LoadPrivateKey(opts.SignKey, func() ([]byte, error) { return password, nil }); err != nil || len(places) == 0 {
			return result, errkind.Invalid(cmp.Or(err, errors.New("nothing is stored that could be signed: add --push REF")))
		}
	}
	save.Leaves, save.IncludeProject = opts.Push != "", opts.IncludeProject
	err = s.save(ctx, save, func(c *capture.Capture) error {
		result = Snapshot{ID: s.ID(), Stopped: c.Stopped}
		for _, r := range c.Changed {
			result.Changed += r.Length
		}
		if c.Secret != "" && len(places) > 0 && !opts.IncludeSecrets {
			return errkind.Mark(fmt.Errorf("the guest has kept a copy of the secret %s, which anyone who can pull the snapshot could read: pass --include-secrets if they may", c.Secret), ErrRefused)
		}
		if c.Config.Sandbox.HoldsSecrets && opts.Push != "" && !opts.IncludeSecrets {
			return errkind.Mark(errors.New("its template is a snapshot that was stored with a secret in it: pass --include-secrets if that may be pushed too"), ErrRefused)
		}
		for _, ref := range places {
			stored, err := s.publish(ctx, c, publish.Options{Ref: ref, Signer: signer, NoCache: save.Pause})
			if err != nil {
				return err
			}
			result.Ref, result.Digest, result.Stored, result.Uploaded = ref.String(), string(stored.Digest), stored.Stored, stored.Uploaded
		}
		return nil
	})
	return result, err
}

func (s *Sandbox) publish(ctx context.Context, c *capture.Capture, opts publish.Options) (*publish.Result, error) {
	h := s.host
	origin, err := registry.ParseRef(c.Template.Ref)
	if err != nil {
		return nil, err
	}
	template, err := h.templateOf(ctx, c)
	if err != nil {
		return nil, err
	}
	defer template.Close()
	last := map[string]digest.Digest{}
	_ = atomicfile.ReadJSON(c.Path(capture.SnapshotsFile), &last) // without it, more is stored
	opts.Previous = last[opts.Ref.Repository()]
	c.Config.Sandbox.HoldsSecrets = c.Config.Sandbox.HoldsSecrets || c.Secret != ""
	files := c.Bundle()
	result, err := publish.New(h.dirs, h.config, h.log).Publish(ctx, &publish.Capture{
		Config: c.Config, Pages: files.Memory, Changed: c.Changed, VMState: files.VMState, Scratch: files.Scratch, Project: files.Project,
		Template: publish.Template{Ref: origin, Digest: origin.Digest, Bundle: template.Bundle, Dir: template.Dir},
	}, opts)
	if err != nil {
		return nil, err
	}
	last[opts.Ref.Repository()] = result.Digest
	data, _ := json.Marshal(last) // texts always encode
	for _, dir := range []string{filepath.Join(h.dirs.Sandboxes(), s.ID(), state.OriginDir), filepath.Join(h.dirs.Paused(), s.ID())} {
		_ = os.WriteFile(filepath.Join(dir, capture.SnapshotsFile), data, 0o600) // it is in one of the two
	}
	return result, nil
}
