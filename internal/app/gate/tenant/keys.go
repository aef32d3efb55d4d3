// Package tenant keeps the gateway's API keys. Each key is a tenant, with limits of its own.
package tenant

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
)

// ErrUnknown means that there is no such key, or no longer.
var ErrUnknown = errors.New("no such key")

// Tenant is the holder of one key.
type Tenant struct {
	// ID is safe in a path. A later key of the same name has another.
	ID      string    `json:"id"`
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	Limits  Limits    `json:"limits"`
}

// Keys is a directory with a file for each key. Every look-up reads it, so a
// change holds from the next request on.
type Keys struct{ Dir string }

// Key is what is kept of a key.
type Key struct {
	Tenant
	Hash string `json:"sha256"`
}

const idLength = 24

var (
	validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)
	validHash = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// hash needs no salt or stretching, since a key is 160 random bits.
func hash(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:])
}

// NewKey returns a new tenant's secret, and what is to be kept of it.
func NewKey(name string, limits Limits) (secret string, _ Key, _ error) {
	random := make([]byte, 20)
	rand.Read(random)
	secret = "e2b_" + hex.EncodeToString(random) // older SDKs take no other form
	key := Key{Tenant{hash(secret)[:idLength], name, time.Now().UTC(), limits}, hash(secret)}
	return secret, key, key.Check()
}

// Check refuses a key that NewKey would not have made.
func (f Key) Check() error {
	switch {
	case !validName.MatchString(f.Name):
		return errkind.Invalid(fmt.Errorf("%.100q is not a key's name: use up to 63 letters, digits, '.', '_' and '-'", f.Name))
	case !validHash.MatchString(f.Hash) || f.ID != f.Hash[:idLength]:
		return errkind.Invalid(fmt.Errorf("the key %s was not made by `sbxgate key add`", f.Name))
	}
	return errkind.Invalid(f.Limits.check())
}

// NameTaken is the error for a second key of one name.
func NameTaken(name string) error {
	return errkind.Mark(fmt.Errorf("there is a key %s already: choose another name, or remove that one", name), errkind.ErrConflict)
}

// Add makes a tenant, and returns its key, which is not kept.
func (k Keys) Add(name string, limits Limits) (string, error) {
	secret, key, err := NewKey(name, limits)
	if err != nil {
		return "", err
	}
	return secret, k.change(name, func(_ Key, found bool) error {
		if found {
			return NameTaken(name)
		}
		return k.write(key)
	})
}

// Replace makes the directory a copy of keys that are kept elsewhere.
func (k Keys) Replace(keys []Key) error {
	if err := os.MkdirAll(k.Dir, 0o700); err != nil {
		return err
	}
	files, err := os.ReadDir(k.Dir)
	errs := []error{err}
	wanted := map[string]bool{}
	for _, key := range keys {
		wanted[k.path(key.ID)] = true
		if have, _ := k.read(key.ID); have != key {
			errs = append(errs, k.write(key))
		}
	}
	for _, file := range files {
		if path := filepath.Join(k.Dir, file.Name()); !wanted[path] {
			errs = append(errs, os.Remove(path))
		}
	}
	return errors.Join(errs...)
}

// Remove revokes a key.
func (k Keys) Remove(name string) error {
	return k.changeKnown(name, func(f Key) error {
		return errors.Join(os.Remove(k.path(f.ID)), atomicfile.Flush(k.Dir))
	})
}

// SetLimits changes a key's limits.
func (k Keys) SetLimits(name string, edit func(*Limits)) error {
	return k.changeKnown(name, func(f Key) error {
		edit(&f.Limits)
		return k.write(f)
	})
}

func (k Keys) changeKnown(name string, do func(Key) error) error {
	return k.change(name, func(f Key, found bool) error {
		if !found {
			return fmt.Errorf("%w %.100q: `sbxgate key ls` lists them", ErrUnknown, name)
		}
		return do(f)
	})
}

func (k Keys) change(name string, do func(f Key, found bool) error) error {
	if err := os.MkdirAll(k.Dir, 0o700); err != nil {
		return err
	}
	lock, err := flock.Open(k.Dir, flock.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	all, err := k.files()
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(all, func(f Key) bool { return strings.EqualFold(f.Name, name) }); i >= 0 {
		return do(all[i], true)
	}
	return do(Key{}, false)
}

// List returns the tenants in order of name.
func (k Keys) List() ([]Tenant, error) {
	files, err := k.files()
	all := make([]Tenant, len(files))
	for i, f := range files {
		all[i] = f.Tenant
	}
	slices.SortFunc(all, func(a, b Tenant) int { return strings.Compare(a.Name, b.Name) })
	return all, err
}

// Authenticate returns the tenant that holds key.
func (k Keys) Authenticate(key string) (*Tenant, error) {
	sum := hash(key)
	f, err := k.read(sum[:idLength])
	if err != nil {
		return nil, err
	}
	if subtle.ConstantTimeCompare([]byte(f.Hash), []byte(sum)) != 1 {
		return nil, ErrUnknown
	}
	return &f.Tenant, nil
}

// Find returns the tenant that has an ID.
func (k Keys) Find(id string) (*Tenant, error) {
	f, err := k.read(id)
	if err != nil {
		return nil, err
	}
	return &f.Tenant, nil
}

func (k Keys) path(id string) string { return filepath.Join(k.Dir, id+".json") }

func (k Keys) read(id string) (f Key, _ error) {
	data, err := os.ReadFile(k.path(id))
	if errors.Is(err, fs.ErrNotExist) {
		return f, ErrUnknown
	} else if err != nil {
		return f, err
	}
	if err := json.Unmarshal(data, &f); err != nil {
		return f, fmt.Errorf("%s is damaged: %w", k.path(id), err)
	}
	return f, nil
}

func (k Keys) write(f Key) error {
	if err := f.Check(); err != nil {
		return err
	}
	data, err := json.Marshal(f)
	if err != nil {
		return err
	}
	return atomicfile.WriteBytes(k.path(f.ID), data)
}

func (k Keys) files() (all []Key, _ error) {
	entries, err := os.ReadDir(k.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		id, isKey := strings.CutSuffix(entry.Name(), ".json")
		if !isKey {
			continue
		}
		if f, err := k.read(id); err == nil {
			all = append(all, f)
		} else if !errors.Is(err, ErrUnknown) {
			return nil, err
		}
	}
	return all, nil
}
