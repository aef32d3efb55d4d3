package service

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// MaxTimeout is the longest time-to-live.
	MaxTimeout = 30 * 24 * time.Hour
	// maxMetadata counts the bytes of keys and values.
	maxMetadata = 32 << 10

	// The labels by which an operator, and the next gateway, know our sandboxes.
	// A sandbox's ID is none of them, since it opens its ports.
	labelTenant = "sbxgate.tenant"
	labelKept   = "sbxgate.recorded"
)

func invalidf(format string, args ...any) error {
	return errkind.Mark(fmt.Errorf(format, args...), errkind.ErrInvalid)
}

func checkTimeout(timeout time.Duration) error {
	if timeout < 0 || timeout > MaxTimeout {
		return invalidf("a timeout is between 0 and %d seconds", MaxTimeout/time.Second)
	}
	return nil
}

// ttl is a timeout for a node, to which zero means never.
func ttl(timeout time.Duration) time.Duration { return max(timeout, time.Nanosecond) }

func (spec Spec) check() error {
	size := 0
	for key, value := range spec.Metadata {
		size += len(key) + len(value)
	}
	switch {
	case size > maxMetadata:
		return invalidf("the metadata comes to %d bytes, over the limit of %d", size, maxMetadata)
	case spec.AutoResume && spec.AutoPause && spec.DiskOnly:
		return invalidf("a sandbox that pauses without its memory cannot be resumed by traffic")
	}
	return checkTimeout(spec.Timeout)
}

// Environ returns variables as KEY=VALUE, in order.
func Environ(variables map[string]string) (env []string, _ error) {
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		if name == "" || strings.Contains(name, "=") {
			return nil, invalidf("%.100q is not the name of a variable", name)
		}
		env = append(env, name+"="+variables[name])
	}
	return env, nil
}

// Create starts a sandbox.
func (s *Service) Create(ctx context.Context, t *tenant.Tenant, spec Spec) (Sandbox, error) {
	if err := spec.check(); err != nil {
		return Sandbox{}, err
	}
	template, err := s.Resolve(t, spec.Template)
	if err != nil {
		return Sandbox{}, err
	}
	r := s.newRecord(Record{Spec: spec, Tenant: t.ID, TemplateID: template.ID, Inherited: template.Size})
	opts, err := s.options(t, r)
	if err != nil {
		return Sandbox{}, err
	}
	config, err := s.config.Node.Describe(ctx, template.Ref)
	if errors.Is(err, errkind.ErrNotFound) {
		return Sandbox{}, noTemplate(spec.Template)
	} else if err != nil {
		return Sandbox{}, err
	}
	r.Machine, r.HasWorkdir = config.Machine, config.Process.Workdir != ""
	if err := spec.Size.Check(r.Machine); err != nil {
		return Sandbox{}, err
	}
	e := newEntry(r)
	if err := s.reserve(ctx, t, e); err != nil {
		return Sandbox{}, err
	}
	guest, err := s.config.Node.Start(ctx, template.Ref, opts)
	if err != nil {
		s.forget(e)
		return Sandbox{}, nodeError(err)
	}
	return s.register(ctx, e, r, guest)
}

// newRecord gives r an identity of its own.
func (s *Service) newRecord(r Record) Record {
	r.ID, r.NodeID, r.AccessToken, r.TrafficToken = NewID()+s.config.IDSuffix, "", NewID(), NewID()
	r.PrivatePorts, r.Boot = r.PrivatePorts || s.config.PrivatePorts, r.AutoPause && r.DiskOnly
	r.Ephemeral = r.Ephemeral || s.config.Dir == ""
	return r
}

// options is the only place where a caller's words become a node's options.
func (s *Service) options(t *tenant.Tenant, r Record) (sandbox.StartOptions, error) {
	opts := sandbox.StartOptions{TTL: ttl(r.Timeout), Ephemeral: r.Ephemeral, Labels: map[string]string{labelTenant: t.Name}}
	if s.config.Dir != "" {
		opts.Labels[labelKept] = "true"
	}
	if r.AutoPause {
		opts.OnTTL = sandbox.OnTTLPause
	}
	env, err := Environ(r.Env)
	if err != nil {
		return opts, err
	}
	opts.Env = append([]string{"E2B_SANDBOX=true", "E2B_SANDBOX_ID=" + r.ID, "E2B_TEMPLATE_ID=" + r.TemplateID}, env...)
	if err := s.grant(&opts, r.Network); err != nil {
		return opts, err
	}
	_, err = opts.Bind()
	return opts, err
}

// register records a sandbox that has started, or else stops it.
func (s *Service) register(ctx context.Context, e *entry, r Record, guest Guest) (Sandbox, error) {
	r.NodeID, r.Started, r.Env = guest.Info().ID, time.Now().UTC().Truncate(time.Microsecond), nil
	err := context.Cause(ctx) // nobody would learn its id
	if err == nil {
		err = s.keep(e, r, false)
	}
	if err != nil {
		err = errors.Join(err, guest.Stop(context.WithoutCancel(ctx)))
		s.forget(e)
		return Sandbox{}, err
	}
	return view(r, guest), nil
}

// Fork starts count clones of a sandbox, all of them or none.
func (s *Service) Fork(ctx context.Context, t *tenant.Tenant, id string, count int, timeout time.Duration) (forks []Sandbox, _ error) {
	if count < 1 || count > sandbox.MaxForks {
		return nil, invalidf("a fork makes 1 to %d sandboxes, not %d", sandbox.MaxForks, count)
	}
	if err := checkTimeout(timeout); err != nil {
		return nil, err
	}
	err := s.change(ctx, t, id, func(_ context.Context, _ *entry, parent Sandbox) (err error) {
		if parent.Paused {
			return sandbox.ErrPaused
		}
		parent.Timeout = timeout
		records, entries, opts := make([]Record, count), make([]*entry, count), make([]sandbox.StartOptions, count)
		for i := range count {
			records[i] = s.newRecord(parent.Record)
			entries[i] = newEntry(records[i])
			if opts[i], err = s.options(t, records[i]); err != nil {
				return err
			}
		}
		if err := s.reserve(ctx, t, entries...); err != nil {
			return err
		}
		guests, err := s.config.Node.Fork(ctx, parent.NodeID, opts)
		for i, guest := range guests {
			fork, unrecorded := s.register(ctx, entries[i], records[i], guest)
			forks, err = append(forks, fork), errors.Join(err, unrecorded)
		}
		if err != nil {
			for _, guest := range guests {
				_ = guest.Stop(context.WithoutCancel(ctx)) // or else its time runs out
			}
			for _, e := range entries {
				s.forget(e)
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return forks, nil
}
