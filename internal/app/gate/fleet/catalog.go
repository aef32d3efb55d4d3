package fleet

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// describeTimeout allows for the download of a template.
const describeTimeout = 15 * time.Minute

// catalog is a service.Catalog that the whole fleet shares.
type catalog struct {
	table *cluster.Table[cluster.Owned]
	// describe is for Put, which only a node calls.
	describe func(ctx context.Context, ref string) (*snapshotfmt.Config, error)

	mu       sync.Mutex
	byTenant map[string]map[string]service.Template
	owners   map[string]string
}

func watchCatalog(ctx context.Context, c *cluster.Cluster) (*catalog, error) {
	table, err := cluster.Watch(ctx, c.Owned)
	if err != nil {
		return nil, err
	}
	all := &catalog{table: table, byTenant: map[string]map[string]service.Template{}, owners: map[string]string{}}
	table.Listen(all.set)
	return all, nil
}

func (c *catalog) set(id string, o *cluster.Owned) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if delete(c.byTenant[c.owners[id]], id); o == nil {
		delete(c.owners, id)
		return
	}
	if c.owners[id] = o.Tenant; c.byTenant[o.Tenant] == nil {
		c.byTenant[o.Tenant] = map[string]service.Template{}
	}
	c.byTenant[o.Tenant][id] = service.Template{ID: id, Tenant: o.Tenant, Names: o.Names, Ref: o.Ref, Sandbox: o.Sandbox, Size: o.Size, Created: o.Created}
}

// Templates puts the newest first, which so has a name that two nodes gave at once.
func (c *catalog) Templates(tenant string) (all []service.Template) {
	c.mu.Lock()
	defer c.mu.Unlock()
	owners := c.byTenant
	if tenant != "" {
		owners = map[string]map[string]service.Template{tenant: owners[tenant]}
	}
	for _, own := range owners {
		for _, t := range own {
			all = append(all, t)
		}
	}
	slices.SortFunc(all, func(a, b service.Template) int { return b.Created.Compare(a.Created) })
	return all
}

// refresh is for what another node may have made a moment ago. If it fails, the view serves.
func (c *catalog) refresh(ctx context.Context, tenant string) {
	ctx, cancel := context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	_, _ = c.table.ReadAll(ctx, tenant)
}

func (c *catalog) Put(t service.Template) error {
	ctx, cancel := context.WithTimeout(context.Background(), describeTimeout)
	defer cancel()
	known, _ := c.table.Get(t.ID)
	o := cluster.Owned{
		Tenant: t.Tenant, Names: t.Names, Ref: t.Ref, Sandbox: t.Sandbox, Size: t.Size, Created: t.Created, Platform: known.Value.Platform, Memory: known.Value.Memory,
	}
	if o.Platform == nil {
		config, err := c.describe(ctx, t.Ref)
		if err != nil {
			return err
		}
		o.Platform, o.Memory = &config.Platform, config.Machine.Memory
	}
	ctx, cancel = context.WithTimeout(ctx, recordTimeout)
	defer cancel()
	_, err := c.table.Update(ctx, t.ID, func(e *cluster.Entry[cluster.Owned]) error { e.Value = o; return nil })
	return err
}

func (c *catalog) Delete(t service.Template) error {
	ctx, cancel := context.WithTimeout(context.Background(), recordTimeout)
	defer cancel()
	e, err := c.table.Read(ctx, t.ID)
	if err == nil {
		err = c.table.Delete(ctx, t.ID, e.Revision)
	}
	if errors.Is(err, errkind.ErrNotFound) {
		return nil
	}
	return err
}
