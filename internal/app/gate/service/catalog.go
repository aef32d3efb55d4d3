package service

import "sync"

// Catalog keeps the records of tenants' templates.
type Catalog interface {
	// Templates returns those of a tenant, by its ID, or with "", everyone's.
	Templates(tenant string) []Template
	// Put adds one, in the place of any with its ID.
	Put(Template) error
	Delete(Template) error
}

// files is the Catalog of one machine.
type files struct {
	service *Service

	mu   sync.Mutex
	byID map[string]Template
}

func (f *files) Templates(tenant string) (all []Template) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, t := range f.byID {
		if tenant == "" || t.Tenant == tenant {
			all = append(all, t)
		}
	}
	return all
}

func (f *files) Put(t Template) error {
	if err := f.service.save(templatesDir, t.ID, t, true); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.byID[t.ID] = t
	return nil
}

func (f *files) Delete(t Template) error {
	f.service.erase(templatesDir, t.ID)
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.byID, t.ID)
	return nil
}
