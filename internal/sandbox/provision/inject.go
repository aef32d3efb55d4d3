package provision

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/sandbox/confine"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Injection is a set of headers whose first values have been fetched.
type Injection struct {
	rules  []inject.Rule
	values []*headerValue
}

// headerValue is a secret.Sink on the host, and an inject.Source.
type headerValue struct {
	sandbox.Injection
	owner *Resources
	text  atomic.Pointer[string]
}

func (v *headerValue) Put(_ context.Context, id string, fetched []byte) error {
	text, err := inject.Text(v.Prefix, fetched)
	if err != nil {
		return fmt.Errorf("%v: %w", v.Injection, err)
	}
	v.owner.Secrets.Add(id, []byte(text[len(v.Prefix):]))
	v.text.Store(&text)
	return nil
}

func (v *headerValue) Remove(context.Context, string) error {
	v.text.Store(nil)
	return nil
}

func (v *headerValue) Value() (string, bool) {
	if text := v.text.Load(); text != nil {
		return *text, true
	}
	return "", false
}

// fetchInjection also gives the sandbox a CA for any name that has none.
func (r *Resources) fetchInjection(ctx context.Context, wanted []sandbox.Injection) (*Injection, error) {
	confine.Hide()
	set := new(Injection)
	for _, i := range wanted {
		rule, err := inject.NewRule(i.Host, i.Header)
		if err != nil {
			return nil, errkind.Invalid(err)
		}
		value := &headerValue{Injection: i, owner: r}
		rule.Source = value
		set.rules, set.values = append(set.rules, rule), append(set.values, value)
	}
	var fetching errgroup.Group
	for _, value := range set.values {
		fetching.Go(func() error {
			fetched, err := secret.Spec(value.From).Fetch(ctx)
			if err != nil {
				return err
			}
			return value.Put(ctx, value.From.ID, fetched)
		})
	}
	if err := fetching.Wait(); err != nil {
		return nil, errkind.Mark(err, errkind.ErrRefused)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	authorities, err := r.authorities.Cover(set.rules)
	if err == nil {
		r.authorities, r.hasInjected = authorities, true
	}
	return set, err
}

// PrepareInjection does all that may fail of replacing the headers, after Deliver.
func (r *Resources) PrepareInjection(ctx context.Context, wanted []sandbox.Injection) (*Injection, error) {
	if len(wanted) == 0 {
		return new(Injection), nil
	}
	if !r.runsCommands() && slices.ContainsFunc(wanted, func(i sandbox.Injection) bool { return i.From.Command != "" }) {
		return nil, errkind.Mark(errNoCommands, errkind.ErrRefused)
	}
	set, err := r.fetchInjection(ctx, wanted)
	if err != nil {
		return nil, err
	}
	return set, r.installTrust(ctx)
}

// Inject puts a set in place of the last, and renews its values until ctx ends.
func (r *Resources) Inject(ctx context.Context, set *Injection) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopRenewing != nil {
		r.stopRenewing()
	}
	ctx, r.stopRenewing = context.WithCancel(ctx)
	r.Network.SetInjection(set.rules, r.authorities)
	for _, value := range set.values {
		go secret.Keep(ctx, secret.Spec(value.From), value, r.Log)
	}
}

// Inherit gives the sandbox the CAs of the one that it continues or was forked
// from, which its running programs trust. Call it before Acquire.
func (r *Resources) Inherit(authorities inject.Authorities) { r.authorities = authorities }

// Authorities returns the sandbox's CAs, with their keys.
func (r *Resources) Authorities() inject.Authorities {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.authorities
}
