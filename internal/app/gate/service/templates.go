package service

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Template is something to start sandboxes from.
type Template struct {
	// ID is from NewID, or for one of the operator's, its name.
	ID string `json:"id"`
	// Tenant is its owner's ID, or empty for one of the operator's.
	Tenant string `json:"tenant"`
	// Names are as TemplateName gives them. Each leads to one template of a tenant.
	Names []string `json:"names"`
	// Ref is where it is stored, which no caller is told.
	Ref string `json:"ref"`
	// Sandbox is the ID of the sandbox that it is a snapshot of, if it is one.
	Sandbox string    `json:"sandbox,omitempty"`
	Size    int64     `json:"size"`
	Created time.Time `json:"created"`
}

const (
	// ownPrefix begins the names under which tenants' templates are stored.
	ownPrefix  = "sbxgate-"
	defaultTag = ":default"
)

// validName leaves out all that would make a reference name a store or a digest.
var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,127}(:[A-Za-z0-9_][A-Za-z0-9._-]{0,127})?$`)

// TemplateName checks a caller's NAME[:TAG], and returns it with a tag, which is
// "default" if it had none.
func TemplateName(text string) (string, error) {
	name, tag, tagged := strings.Cut(strings.TrimSpace(text), ":")
	if name = strings.ToLower(name); tagged {
		name += ":" + tag
	} else {
		name += defaultTag
	}
	if !validName.MatchString(name) {
		return "", invalidf("%.100q is not a template's name: write NAME or NAME:TAG, in letters, digits, '.', '_' and '-'", text)
	}
	return name, nil
}

func noTemplate(name string) error {
	return errkind.Mark(fmt.Errorf("template %.100q was not found", name), errkind.ErrNotFound)
}

// TemplateRef returns where a tenant's template with this ID is to be stored.
func (s *Service) TemplateRef(id string) string {
	if s.config.Store == "" {
		return ownPrefix + id + ":latest"
	}
	return strings.TrimSuffix(s.config.Store, "/") + "/" + ownPrefix + id + ":latest"
}

// Resolve finds a template by ID or NAME[:TAG]: the tenant's own, else one that the
// operator shares, else a local one, which may turn out not to exist. Otherwise the
// error is errkind.ErrNotFound.
func (s *Service) Resolve(t *tenant.Tenant, text string) (Template, error) {
	if own, ok := s.own(t, text); ok {
		return own, nil
	}
	name, err := TemplateName(text)
	name = strings.TrimSuffix(name, defaultTag)
	if s.config.Shared != nil {
		if ref, ok := s.config.Shared(name); ok {
			return Template{ID: name, Ref: ref}, nil
		}
	}
	if ref, unparsed := registry.ParseRef(name); err != nil || unparsed != nil || !ref.IsLocal() || strings.HasPrefix(name, ownPrefix) {
		return Template{}, noTemplate(text)
	}
	return Template{ID: name, Ref: name}, nil
}

// Find is Resolve for a template that is known to exist.
func (s *Service) Find(ctx context.Context, t *tenant.Tenant, text string) (Template, error) {
	template, err := s.Resolve(t, text)
	if err == nil && template.Tenant == "" {
		if _, err = s.config.Node.Describe(ctx, template.Ref); errors.Is(err, errkind.ErrNotFound) {
			err = noTemplate(text)
		}
	}
	return template, err
}

func (s *Service) own(t *tenant.Tenant, text string) (Template, bool) {
	return Choose(s.Templates(t), text)
}

// Choose finds one of a tenant's templates by ID or NAME[:TAG].
func Choose(own []Template, text string) (Template, bool) {
	name, _ := TemplateName(text) // a bad one matches nothing
	i := slices.IndexFunc(own, func(t Template) bool { return t.ID+defaultTag == name })
	if i < 0 {
		i = slices.IndexFunc(own, func(t Template) bool { return slices.Contains(t.Names, name) })
	}
	if i < 0 {
		return Template{}, false
	}
	return own[i], true
}

// Templates returns a tenant's own, in no order.
func (s *Service) Templates(t *tenant.Tenant) []Template { return s.config.Catalog.Templates(t.ID) }

// AddTemplate records a template that has been stored, in the place of any with its
// ID. It takes its names from the tenant's others, which keep their IDs.
func (s *Service) AddTemplate(t *tenant.Tenant, template Template) error {
	template.Tenant = t.ID
	if template.Created.IsZero() {
		template.Created = time.Now().UTC()
	}
	s.naming.Lock()
	defer s.naming.Unlock()
	changed := []Template{template}
	for _, other := range s.Templates(t) {
		kept := slices.DeleteFunc(slices.Clone(other.Names), func(name string) bool { return slices.Contains(template.Names, name) })
		if other.ID != template.ID && len(kept) < len(other.Names) {
			other.Names = kept
			changed = append(changed, other)
		}
	}
	for _, template := range changed {
		if err := s.config.Catalog.Put(template); err != nil {
			return err
		}
	}
	return nil
}

// RemoveTemplate deletes one of a tenant's own templates. Its sandboxes run on.
func (s *Service) RemoveTemplate(ctx context.Context, t *tenant.Tenant, text string) error {
	template, ok := s.own(t, text)
	if !ok {
		return noTemplate(text)
	}
	if err := s.config.Node.RemoveTemplate(ctx, template.Ref); err != nil && !errors.Is(err, errkind.ErrNotFound) {
		return err
	}
	s.naming.Lock()
	defer s.naming.Unlock()
	return s.config.Catalog.Delete(template)
}

// Snapshot stores a sandbox as a template of its tenant's. name may be empty.
func (s *Service) Snapshot(ctx context.Context, t *tenant.Tenant, id, name string) (Template, error) {
	if err := s.CheckStore(); err != nil {
		return Template{}, err
	}
	template := Template{ID: NewID(), Sandbox: id, Names: []string{}}
	template.Ref = s.TemplateRef(template.ID)
	if name != "" {
		name, err := TemplateName(name)
		if err != nil {
			return template, err
		}
		template.Names = []string{name}
	}
	opts := sandbox.SnapshotOptions{Tag: template.Ref}
	if s.config.Store != "" {
		opts = sandbox.SnapshotOptions{Push: template.Ref}
	}
	// A header rule's value may be any common text, and is the tenant's own, as the snapshot is.
	opts.IncludeSecrets, opts.SignKey = true, s.config.SignKey
	err := s.change(ctx, t, id, func(ctx context.Context, _ *entry, box Sandbox) error {
		if err := s.CheckStored(t, 0); err != nil {
			return err
		}
		stored, err := box.Guest.Snapshot(ctx, opts)
		if err != nil {
			return err
		}
		// It keeps its template's pages, also after that one is deleted. Those of an
		// operator's template are copied, if that is in another store.
		template.Size = max(box.Inherited+stored.Stored, stored.Uploaded)
		return s.AddTemplate(t, template)
	})
	return template, err
}
