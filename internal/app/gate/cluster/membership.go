package cluster

import (
	"context"
	"math/rand/v2"
	"reflect"
	"sync"
	"time"
)

const (
	// PublishInterval is how often a node looks whether it has news. It bounds the
	// writes that claims cause, however many there are.
	PublishInterval = 10 * time.Second
	// RenewInterval is how often a node with no news writes all the same.
	RenewInterval = 3 * PublishInterval
	// SilentAfter is how long a node may go unheard before it counts as lost.
	SilentAfter = 3 * RenewInterval
)

// Membership is a node's own place in the fleet.
type Membership struct {
	*Cluster
	Name string

	machines *Table[Machine]
	cordons  Signal
	news     Signal

	mu         sync.Mutex
	describers []func(*Member)
	last       Entry[Member]
}

// Join publishes a member, and keeps doing so until ctx ends. describe fills in what
// its Machine does not say. The record outlasts the process, as its sandboxes do.
func Join(ctx context.Context, c *Cluster, name string, describe func(*Member)) (*Membership, error) {
	machines, err := WatchOne(ctx, c.Machines, name)
	if err != nil {
		return nil, err
	}
	if _, known := machines.Get(name); !known {
		c.Log.Warn("Kubernetes has no node " + name + ", so this one has no labels and cannot be cordoned")
	}
	m := &Membership{
		Cluster: c, Name: name, machines: machines, cordons: NewSignal(), news: NewSignal(),
		describers: []func(*Member){describe}, last: Entry[Member]{Name: name},
	}
	machines.Notify(m.cordons)
	machines.Notify(m.news)
	if err := m.Publish(ctx); err != nil {
		return nil, err
	}
	go m.publishLoop(ctx)
	return m, nil
}

// Cordoned reports whether the machine is marked as unschedulable.
func (m *Membership) Cordoned() bool {
	machine, _ := m.machines.Get(m.Name)
	return machine.Value.Cordoned
}

// Changes has one reader, whom it wakes when Cordoned may have changed.
func (m *Membership) Changes() <-chan struct{} { return m.cordons }

// Warn tells the operator of something on this node. reason is one word in CamelCase.
func (m *Membership) Warn(ctx context.Context, reason, message string) error {
	return m.Announce(ctx, Event{Kind: KindMember, Name: m.Name, Warning: true, Reason: reason, Message: message})
}

// Describe adds to what is published.
func (m *Membership) Describe(describe func(*Member)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.describers = append(m.describers, describe)
}

// PublishSoon is Publish for a caller that does not wait.
func (m *Membership) PublishSoon() { m.news.Raise() }

// Publish writes the member now, if it has changed or is due. It is for news that
// cannot wait, such as a drain, and never for a claim.
func (m *Membership) Publish(ctx context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	machine, _ := m.machines.Get(m.Name)
	member := Member{Name: m.Name, MachineUID: machine.Value.UID, Labels: machine.Value.Labels, Renewed: m.last.Value.Renewed}
	for _, describe := range m.describers {
		describe(&member)
	}
	member.Draining = member.Draining || machine.Value.Cordoned
	member.Room.Memory &^= 64<<20 - 1 // free memory is never still
	if reflect.DeepEqual(member, m.last.Value) && time.Since(member.Renewed) < RenewInterval-PublishInterval/2 {
		return nil
	}
	member.Renewed = time.Now()
	written, err := update(ctx, m.Members, m.last, func(e *Entry[Member]) error {
		e.Value = member
		return nil
	})
	if err == nil {
		m.last.Revision, m.last.Value = written.Revision, member
	}
	return err
}

func (m *Membership) publishLoop(ctx context.Context) {
	// Nodes that started together should not write together.
	for pause, failing := rand.N(PublishInterval), false; ; pause = PublishInterval {
		select {
		case <-ctx.Done():
			return
		case <-m.news:
		case <-time.After(pause):
		}
		err := m.Publish(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			m.Log.Warn("this node serves on, but cannot publish its state", "error", err)
		}
		failing = err != nil
	}
}
