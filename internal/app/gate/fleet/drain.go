package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// movers is how many sandboxes are paused and stored at once.
	movers = 4
	// callPatience is how long a sandbox's calls get to finish before it is paused.
	callPatience   = 5 * time.Second
	settleInterval = 5 * time.Second
	// maxNamed is how many sandboxes an event names. The log has them all.
	maxNamed = 10
)

// Run drains the node whenever it is cordoned, and settles its records, until ctx ends.
func (n *Node) Run(ctx context.Context) {
	var settling sync.WaitGroup
	defer settling.Wait()
	settling.Go(func() { n.settleLoop(ctx) })
	retry := backoff.ExponentialBackOff{InitialInterval: 30 * time.Second, Multiplier: 2, MaxInterval: 10 * time.Minute}
	var current *drain
	var again <-chan time.Time
	for due := false; ; {
		if !n.Membership.Cordoned() {
			current, again = nil, nil
		} else if current == nil || due {
			if current == nil {
				current = &drain{Node: n}
				retry.Reset()
			}
			current.pass(ctx)
			again = time.After(retry.NextBackOff())
		}
		select {
		case <-ctx.Done():
			return
		case <-n.Membership.Changes():
			due = false
		case <-again:
			due = true
		}
	}
}

func (n *Node) settleLoop(ctx context.Context) {
	for failing := false; ; {
		err := n.Settle(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			n.Log.Warn("the records of moved sandboxes will be brought up to date later", "error", err)
		}
		if failing = err != nil; pace.Sleep(ctx, settleInterval) != nil {
			return
		}
	}
}

// Stop drains the node for good. Every sandbox is then in the store, or paused on its disk.
func (n *Node) Stop(ctx context.Context) {
	n.stopping.Store(true)
	// The last quarter is for pausing those that are left.
	ctx, cancel := context.WithTimeout(ctx, n.DrainTimeout*3/4)
	defer cancel()
	(&drain{Node: n, final: true}).pass(ctx)
	_ = n.Settle(ctx) // or else the next process does
}

// drain is one cordon, or the stop.
type drain struct {
	*Node
	final bool
	// reported has the ids of the sandboxes that were said to stay, and secret those that hold one.
	reported, secret sync.Map
	// first has a *sync.Once for each repository and template.
	first    sync.Map
	uploaded atomic.Int64
}

// pass reports what cannot move, and then moves the rest until ctx ends.
func (d *drain) pass(ctx context.Context) {
	d.draining.Lock()
	defer d.draining.Unlock()
	d.publish(ctx)
	defer d.publish(ctx)
	for d.service.Starting() && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	leavers, stayers := d.plan(ctx)
	d.keep(ctx, stayers)
	if len(leavers) == 0 {
		return
	}
	d.Log.Info(fmt.Sprintf("draining: moving %d sandboxes to the store", len(leavers)))
	began, failed := time.Now(), d.each(leavers, func(r service.Record) error { return d.move(ctx, r) })
	if ctx.Err() != nil && !d.final {
		return // the stop takes over
	}
	d.keep(ctx, failed)
	d.Log.Info(fmt.Sprintf("drained: moved %d sandboxes in %v, and sent %s", len(leavers)-len(failed), time.Since(began).Round(time.Millisecond), units.FormatSize(d.uploaded.Swap(0))))
}

func (d *drain) publish(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordTimeout)
	defer cancel()
	_ = d.Membership.Publish(ctx) // gateways learn of a drain from its refusals too
}

// stayer is a sandbox that cannot move, and why.
type stayer struct {
	service.Record
	why error
}

// each returns those for which do failed, unless they have ended.
func (d *drain) each(all []service.Record, do func(service.Record) error) (failed []stayer) {
	var working errgroup.Group
	var mu sync.Mutex
	working.SetLimit(movers)
	for _, r := range all {
		working.Go(func() error {
			if err := do(r); err != nil && !errors.Is(err, sandbox.ErrNoSandbox) && !errors.Is(err, sandbox.ErrStopped) {
				mu.Lock()
				defer mu.Unlock()
				failed = append(failed, stayer{r, err})
			}
			return nil
		})
	}
	_ = working.Wait() // none fails
	return failed
}

var errSecret = errors.New("the value of an injected header is in its memory or on its disk")

func (d *drain) plan(ctx context.Context) (leavers []service.Record, stayers []stayer) {
	all := slices.DeleteFunc(d.service.Records(), func(r service.Record) bool { return d.ledger.gaveUp(r.NodeID) })
	if len(all) == 0 {
		return nil, nil
	}
	asking, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*recordTimeout)
	defer cancel()
	members, unlisted := d.Membership.Members.ReadAll(asking, "")
	stayers = d.each(all, func(r service.Record) error {
		_, secret := d.secret.Load(r.ID)
		switch {
		case d.findStored(r.NodeID) != nil: // it may be arriving, which move waits for
			return nil
		case r.Ephemeral:
			return errors.New("it ends with its MCP session")
		case d.vault.root == "":
			return errors.New("the fleet has no --store")
		case unlisted != nil:
			return fmt.Errorf("the API server does not answer: %w", unlisted)
		case secret:
			return errSecret
		}
		platform, err := d.Shared.Platform(context.WithoutCancel(ctx), r.NodeID)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(members, func(m cluster.Entry[cluster.Member]) bool {
			return m.Name != d.Membership.Name && !m.Value.Draining && time.Since(m.Value.Renewed) < 2*cluster.SilentAfter && m.Value.Accepts(platform)
		}) {
			return errors.New("no other node fits it")
		}
		if len(r.Network.Headers) > 0 { // only a pause tells
			return d.suspend(ctx, r, d.checkSecret)
		}
		return nil
	})
	stays := map[string]bool{}
	for _, s := range stayers {
		stays[s.ID] = true
	}
	return slices.DeleteFunc(all, func(r service.Record) bool { return stays[r.ID] }), stayers
}

func (d *drain) checkSecret(box service.Sandbox) error {
	c, err := d.Shared.Capture(box.NodeID)
	if err == nil && (c.Secret != "" || c.Config.Sandbox.HoldsSecrets) {
		d.secret.Store(box.ID, true)
		return errSecret
	}
	return err
}

// keep reports sandboxes that stay, and pauses them on this node's disk. In a cordon it
// does so once, since their tenants may go on using them.
func (d *drain) keep(ctx context.Context, stayers []stayer) {
	byReason := map[string][]string{}
	var running []service.Record
	for _, s := range stayers {
		if d.final {
			d.parked.Store(s.NodeID, true)
		}
		if _, known := d.reported.Swap(s.ID, true); !known || d.final {
			d.Log.Warn(fmt.Sprintf("%s cannot move: %v", s.NodeID, s.why))
			byReason[s.why.Error()] = append(byReason[s.why.Error()], s.NodeID)
			if !s.Ephemeral && !d.ledger.gaveUp(s.NodeID) {
				running = append(running, s.Record)
			}
		}
	}
	telling, cancel := context.WithTimeout(context.WithoutCancel(ctx), recordTimeout)
	defer cancel()
	reasons := slices.Sorted(maps.Keys(byReason))
	for _, why := range reasons[:min(len(reasons), maxNamed)] {
		ids := byReason[why]
		message := fmt.Sprintf("%d sandboxes stay on this node (%s): %.500s", len(ids), strings.Join(ids[:min(len(ids), maxNamed)], ", "), why)
		_ = d.Membership.Warn(telling, "CannotMove", message) // the log has it
	}
	for _, s := range d.each(running, func(r service.Record) error { return d.suspend(ctx, r, nil) }) {
		d.Log.Warn(s.NodeID+" could not be paused, and runs on", "error", s.why)
	}
}

// suspend pauses a sandbox even if ctx has ended. Calls for it wait until then has returned.
func (d *drain) suspend(ctx context.Context, r service.Record, then func(service.Sandbox) error) error {
	defer d.traffic.shut(ctx, r.ID, callPatience)()
	return d.service.Suspend(context.WithoutCancel(ctx), r.ID, then)
}

func (d *drain) move(ctx context.Context, r service.Record) error {
	switch {
	case !d.closed():
		return nil // the cordon was lifted
	case ctx.Err() != nil:
		return errors.New("--drain-timeout has run out")
	}
	return d.suspend(ctx, r, func(box service.Sandbox) (err error) {
		if d.findStored(r.NodeID) != nil {
			return nil
		}
		// The first sends the template's packs, which the others would otherwise send too.
		once, _ := d.first.LoadOrStore(r.Tenant+" "+box.Guest.Info().Digest, new(sync.Once))
		store := sync.OnceValue(func() error { return d.store(ctx, box) })
		once.(*sync.Once).Do(func() { _ = store() }) // which remembers
		return store()
	})
}

// store gives up a sandbox that is paused.
func (d *drain) store(ctx context.Context, box service.Sandbox) error {
	defer d.ledger.lock(box.ID)()
	if err := d.checkSecret(box); err != nil {
		return err
	}
	if err := d.ledger.register(ctx, box.ID, box.NodeID, box.Tenant); err != nil {
		return err
	}
	t := d.ledger.get(box.ID)
	t.Phase, t.Next = leaving, cluster.Moved{Tenant: box.Tenant, Ref: d.vault.newRef(box.Record), Memory: box.Machine.Memory}
	if !box.AutoPause {
		t.Next.Ends = box.Until
	}
	c, err := d.Shared.Capture(box.NodeID)
	if err != nil {
		return err
	}
	t.Next.Platform = &c.Config.Platform
	pushed, err := box.Guest.Pause(ctx, sandbox.SnapshotOptions{Push: t.Next.Ref, SignKey: d.Service.SignKey})
	if err != nil {
		return err
	}
	d.uploaded.Add(pushed.Uploaded)
	ref, err := registry.ParseRef(t.Next.Ref)
	if err == nil {
		err = d.vault.put(ctx, t.Next.Ref, sealed{box.Record, box.Guest.Info().Paused, ref.Repository() + "@" + pushed.Digest, c.Authorities})
	}
	if err == nil {
		err = d.ledger.put(t)
	}
	if err != nil {
		d.unstore(ctx, t.Next.Ref)
		return err
	}
	return d.settle(context.WithoutCancel(ctx), box.ID)
}
