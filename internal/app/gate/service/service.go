// Package service is the gateway's one way to sandboxes and templates. It gives each
// tenant its own, within its limits, whichever protocol asks and wherever they run.
package service

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
	"github.com/sbxkit/sbxkit/registry"
)

// Config is what the operator decides.
type Config struct {
	Node Node
	// Dir keeps the records of sandboxes and templates, for one Service at a time.
	// If it is empty there are none, and sandboxes end with this process.
	Dir string
	// Allow is the most that any sandbox may reach.
	Allow []string
	// Store, if set, is the start of the references of tenants' templates, such as
	// s3://BUCKET/PREFIX. Otherwise they are in the local store.
	Store string
	// Shared returns the reference of one of the operator's templates, by its name.
	// Local templates need no entry.
	Shared func(name string) (ref string, ok bool)
	// PrivatePorts makes every sandbox's ports need its traffic token.
	PrivatePorts bool
	// IDSuffix ends the id of each new sandbox.
	IDSuffix string
	// Catalog, if set, keeps the records of templates in place of Dir.
	Catalog Catalog
	// SignKey, if set, is the path of the key that signs snapshots.
	SignKey string
	// NoStore, if set, is the answer to a snapshot or a build when there is no Store.
	NoStore error
	Log     *slog.Logger
}

// Service is safe for concurrent use.
type Service struct {
	config Config
	// naming is held while the records of templates change.
	naming sync.Mutex

	mu        sync.Mutex
	sandboxes map[string]*entry
	counters  []func(tenant string) int64
}

// Open takes over the sandboxes and templates that are recorded in config.Dir.
func Open(ctx context.Context, config Config) (*Service, error) {
	s := &Service{config: config, sandboxes: map[string]*entry{}}
	own := &files{service: s, byID: map[string]Template{}}
	if config.Catalog == nil {
		s.config.Catalog = own
	}
	if err := (policy.Policy{Allow: config.Allow}).Validate(); err != nil {
		return nil, errkind.Invalid(err)
	}
	if ref, err := registry.ParseRef(s.TemplateRef(NewID())); err != nil || ref.IsLocal() != (config.Store == "") {
		return nil, errkind.Invalid(fmt.Errorf("%q is not a store: write file:///DIR, s3://BUCKET/PREFIX or HOST/PATH", config.Store))
	}
	if config.Dir == "" {
		return s, nil
	}
	err := errors.Join(
		load(s, sandboxesDir, func(r Record) {
			r.PrivatePorts = r.PrivatePorts || config.PrivatePorts
			s.sandboxes[r.ID] = newEntry(r)
		}),
		load(s, templatesDir, func(t Template) { own.byID[t.ID] = t }),
	)
	if err != nil {
		return nil, err
	}
	return s, s.adopt(ctx)
}

// Allow returns the operator's ceiling on the network.
func (s *Service) Allow() []string { return s.config.Allow }

// CheckStore refuses a new template if there is nowhere to keep it.
func (s *Service) CheckStore() error {
	if s.config.Store == "" {
		return s.config.NoStore
	}
	return nil
}

// NewID returns 128 random bits, as lower-case letters and digits.
func NewID() string { return strings.ToLower(rand.Text()) }

const (
	sandboxesDir = "sandboxes"
	templatesDir = "templates"
)

func (s *Service) path(kind, id string) string { return filepath.Join(s.config.Dir, kind, id+".json") }

// HasSandboxes reports whether any is recorded in a Config's Dir.
func HasSandboxes(dir string) bool {
	records, _ := fs.Glob(os.DirFS(dir), sandboxesDir+"/*.json") // the pattern is sound
	return len(records) > 0
}

// save waits for the disk only if the record describes something that outlasts a power cut.
func (s *Service) save(kind, id string, record any, lasting bool) error {
	switch {
	case s.config.Dir == "":
		return nil
	case lasting:
		return atomicfile.WriteLastingJSON(s.path(kind, id), record)
	}
	return atomicfile.WriteJSON(s.path(kind, id), record)
}

func (s *Service) erase(kind, id string) {
	if s.config.Dir == "" {
		return
	}
	if err := os.Remove(s.path(kind, id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.config.Log.Warn("removing a record", "error", err)
	}
}

func load[T any](s *Service, kind string, add func(T)) error {
	dir := filepath.Join(s.config.Dir, kind)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	files, err := os.ReadDir(dir)
	for _, file := range files {
		if strings.HasPrefix(file.Name(), ".") {
			continue
		}
		data, err := os.ReadFile(filepath.Join(dir, file.Name()))
		if err != nil {
			return err
		}
		var record T
		if err := json.Unmarshal(data, &record); err != nil {
			s.config.Log.Warn("skipping the damaged record "+filepath.Join(dir, file.Name()), "error", err)
			continue
		}
		add(record)
	}
	return err
}

// Purge ends the sandboxes and deletes the templates of a tenant, by its ID.
func (s *Service) Purge(ctx context.Context, id string) error {
	t := &tenant.Tenant{ID: id}
	var errs []error
	for _, e := range s.entries(id) {
		errs = append(errs, s.Kill(ctx, t, e.id))
	}
	for _, template := range s.Templates(t) {
		errs = append(errs, s.RemoveTemplate(ctx, t, template.ID))
	}
	return errors.Join(errs...)
}
