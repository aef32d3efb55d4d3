package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// MirrorKeys makes a directory hold the fleet's keys and no others, from its return until ctx ends.
func MirrorKeys(ctx context.Context, c *Cluster, to tenant.Keys) error {
	table, err := Watch(ctx, c.Keys)
	if err != nil {
		return err
	}
	changed := NewSignal()
	table.Notify(changed)
	mirror := func() error {
		var keys []tenant.Key
		for _, e := range table.List() {
			keys = append(keys, e.Value)
		}
		return to.Replace(keys)
	}
	if err := mirror(); err != nil {
		return err
	}
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-changed:
			}
			if err := mirror(); err != nil && ctx.Err() == nil {
				c.Log.Warn("copying the fleet's keys", "error", err)
				time.AfterFunc(time.Second, changed.Raise)
			}
		}
	}()
	return nil
}

// Keyring changes the fleet's keys, as tenant.Keys does one machine's.
type Keyring struct {
	Context context.Context
	Keys    Backend[tenant.Key]
}

// Add makes a tenant, and returns its key, which is not kept.
func (k Keyring) Add(name string, limits tenant.Limits) (string, error) {
	secret, key, err := tenant.NewKey(name, limits)
	if err != nil {
		return "", err
	}
	if _, err = k.Keys.Swap(k.Context, Entry[tenant.Key]{Name: strings.ToLower(name), Value: key}); errors.Is(err, errkind.ErrConflict) {
		err = tenant.NameTaken(name)
	}
	return secret, err
}

// Remove revokes a key.
func (k Keyring) Remove(name string) error {
	e, err := k.read(name)
	if err != nil {
		return err
	}
	return k.Keys.Delete(k.Context, e.Name, e.Revision)
}

// SetLimits changes a key's limits.
func (k Keyring) SetLimits(name string, edit func(*tenant.Limits)) error {
	e, err := k.read(name)
	if err != nil {
		return err
	}
	edit(&e.Value.Limits)
	if err := e.Value.Check(); err != nil {
		return err
	}
	_, err = k.Keys.Swap(k.Context, e)
	return err
}

func (k Keyring) read(name string) (Entry[tenant.Key], error) {
	e, err := k.Keys.Read(k.Context, strings.ToLower(name))
	if errors.Is(err, errkind.ErrNotFound) {
		err = fmt.Errorf("%w %.100q: `sbxgate key ls` lists them", tenant.ErrUnknown, name)
	}
	return e, err
}

// List returns the tenants in order of name.
func (k Keyring) List() ([]tenant.Tenant, error) {
	entries, err := k.Keys.ReadAll(k.Context, "")
	all := make([]tenant.Tenant, len(entries))
	for i, e := range entries {
		all[i] = e.Value.Tenant
	}
	slices.SortFunc(all, func(a, b tenant.Tenant) int { return strings.Compare(a.Name, b.Name) })
	return all, err
}
