package rollout

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/pace"
)

// Config is what a gateway needs to control rollouts.
type Config struct {
	Cluster *cluster.Cluster
	Members *cluster.Members
	Resolve Resolver
}

const (
	// The pause between passes grows with the fleet, as the work of a pass does.
	basePause    = 250 * time.Millisecond
	pausePerNode = 500 * time.Microsecond
	// writers is how many assignments are written at once.
	writers = 16
)

// Control runs the fleet's rollouts whenever this process leads, until ctx ends.
func Control(ctx context.Context, config Config) {
	config.Cluster.Lead(ctx, func(ctx context.Context) {
		c := &controller{Config: config, changed: cluster.NewSignal(), pollers: map[string]*poller{}}
		defer c.polling.Wait()
		var err error
		if c.templates, err = cluster.Watch(ctx, c.Cluster.Templates); err != nil {
			return
		}
		if c.assignments, err = cluster.Watch(ctx, c.Cluster.Assignments); err != nil {
			return
		}
		c.templates.Notify(c.changed)
		c.assignments.Notify(c.changed)
		for failing := false; ctx.Err() == nil; {
			c.Members.Connected() // or the lease would have run out
			members := c.Members.All()
			err := c.pass(ctx, members)
			if err != nil && !failing && ctx.Err() == nil && !errors.Is(err, errkind.ErrConflict) {
				c.Cluster.Log.Warn("rolling out templates", "error", err)
			}
			if failing = err != nil; failing {
				c.changed.Raise()
			}
			_ = pace.Sleep(ctx, basePause+time.Duration(len(members))*pausePerNode) // the loop sees its end
			select {
			case <-ctx.Done():
			case <-c.changed:
			case <-c.Members.Changed:
			case <-time.After(cluster.RenewInterval): // for when every node is silent
			}
		}
	})
}

type controller struct {
	Config
	templates   *cluster.Table[cluster.Template]
	assignments *cluster.Table[cluster.Assignment]
	changed     cluster.Signal
	pollers     map[string]*poller
	polling     sync.WaitGroup
}

// pass compares what is wanted with what is reported, and writes only the differences.
func (c *controller) pass(ctx context.Context, members []*cluster.Member) error {
	had := make([]cluster.Entry[cluster.Assignment], len(members))
	wanted := make([]map[string]cluster.Assigned, len(members))
	silent := make([]bool, len(members))
	for i, m := range members {
		had[i], _ = c.assignments.Get(m.Name)
		wanted[i], silent[i] = map[string]cluster.Assigned{}, c.Members.Silent(m.Name)
	}
	var errs []error
	unwanted := maps.Clone(c.pollers)
	for _, t := range c.templates.List() {
		delete(unwanted, t.Name)
		var nodes []*node
		var places []int
		for i, m := range members {
			if selects(t.Value.Spec.NodeSelector, m.Labels) {
				nodes, places = append(nodes, &node{m, silent[i], m.Templates[t.Name], had[i].Value.Templates[t.Name]}), append(places, i)
			}
		}
		err := c.advance(ctx, t, nodes)
		errs = append(errs, err)
		for j, n := range nodes {
			if err != nil { // no node gets ahead of the status, which the next leader goes by
				n.assigned = had[places[j]].Value.Templates[t.Name]
			}
			if n.assigned.Version != "" {
				wanted[places[j]][t.Name] = n.assigned
			}
		}
	}
	for name, p := range unwanted {
		p.stop()
		delete(c.pollers, name)
	}

	// One failure ends the pass, so that a server in trouble is not asked once for each node.
	writes, ctx := errgroup.WithContext(ctx)
	writes.SetLimit(writers)
	for i, e := range had {
		if ctx.Err() == nil && !maps.Equal(e.Value.Templates, wanted[i]) {
			e.Value = cluster.Assignment{MachineUID: members[i].MachineUID, Templates: wanted[i]}
			writes.Go(func() error {
				_, err := c.assignments.Swap(ctx, e)
				return err
			})
		}
	}
	return errors.Join(append(errs, writes.Wait())...)
}

// advance plans one template's next step, and writes its status.
func (c *controller) advance(ctx context.Context, t cluster.Entry[cluster.Template], nodes []*node) error {
	p := c.pollers[t.Name]
	if p == nil || p.uid != t.Value.UID || p.generation != t.Value.Generation {
		p = c.poll(ctx, t.Value, p)
		c.pollers[t.Name] = p
	}
	status, resolved := t.Value.Status, p.last.Load()
	if resolved != nil && resolved.err == nil && resolved.version != status.Target {
		status.Target, status.Digest, status.HaltedOn = resolved.version, digestOf(resolved.version), ""
	}
	plan(t.Value.Spec, &status, nodes)
	if resolved == nil { // nodes that join are served meanwhile
		return nil
	}
	count(&status, nodes)
	events := conclude(t.Value, &status, resolved, nodes)
	if reflect.DeepEqual(status, t.Value.Status) {
		return nil
	}
	t.Value.Status = status
	if _, err := c.templates.Swap(ctx, t); err != nil {
		return err
	}
	for _, event := range events {
		event.Kind, event.Name, event.UID = cluster.KindTemplate, t.Name, t.Value.UID
		c.Cluster.Log.Info(t.Name + ": " + event.Message)
		_ = c.Cluster.Announce(ctx, event) // the status says the same
	}
	return nil
}
