package cluster

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"time"
	"unique"

	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ErrNoNode means that no node fits, but for those that drain or are excluded.
var ErrNoNode = errors.New("no node fits")

// Need is what a sandbox asks of a node. Any node meets the zero Need.
type Need struct {
	// Template, if set, names one of the operator's, which the node must serve.
	Template string
	// Platform, if set, is one that the node must be able to restore.
	Platform *snapshotfmt.Platform
	// Memory is the guest's. A Template's is known.
	Memory int64
	// Exclude names nodes, such as those that have refused.
	Exclude []string
}

const (
	// choices is how many nodes are compared. Were it all, every gateway would pick the same one.
	choices = 4
	// maxPassed is how many nodes that fit, but have no room, are passed over in search of one that has.
	maxPassed = 64
)

// Pick returns a node that fits: one with a sandbox waiting, else one with free
// memory. One that seems full or lost comes last, since the view may be old, and
// only the node can refuse.
func (m *Members) Pick(need Need) (*Member, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	p := picking{Members: m, Need: need, now: time.Now()}
	var best, lastResort *seat
	if need.Template == "" {
		best, lastResort = p.draw(&m.open, false)
	} else if best, _ = p.draw(m.warm[need.Template], true); best == nil {
		best, lastResort = p.draw(m.serving[need.Template], false)
	}
	if best = cmp.Or(best, lastResort); best == nil {
		return nil, ErrNoNode
	}
	report := best.Templates[need.Template]
	best.free -= cmp.Or(need.Memory, report.Memory, 1)
	if report.Idle > 0 {
		if best.taken == nil {
			best.taken = map[string]int{}
		}
		if best.taken[need.Template]++; best.taken[need.Template] >= report.Idle {
			leave(m.warm, need.Template, best)
		}
	}
	return best.Member, nil
}

type picking struct {
	*Members
	Need
	now      time.Time
	accepted map[unique.Handle[string]]bool
}

// draw walks a set from a random place until it has seen enough.
func (p *picking) draw(set *seats, warm bool) (best, lastResort *seat) {
	if set == nil || len(set.list) == 0 {
		return nil, nil
	}
	start, good, passed := rand.N(len(set.list)), 0, 0
	for i := 0; i < len(set.list) && good < choices && passed < maxPassed; i++ {
		switch s := set.list[(start+i)%len(set.list)]; {
		case !p.fits(s):
		case p.answers(s) && (warm || !s.Room.Full):
			good, best = good+1, p.better(best, s)
		default:
			passed, lastResort = passed+1, p.better(lastResort, s)
		}
	}
	return best, lastResort
}

func (p *picking) answers(s *seat) bool { return !p.silent(s) && !p.now.Before(s.suspectUntil) }

func (p *picking) better(a, b *seat) *seat {
	switch {
	case a == nil:
	case p.answers(a) != p.answers(b):
		if p.answers(a) {
			return a
		}
	case a.free >= b.free:
		return a
	}
	return b
}

func (p *picking) fits(s *seat) bool {
	if excluded := slices.Contains(p.Exclude, s.Name); excluded || p.Platform == nil {
		return !excluded
	}
	accepted, known := p.accepted[s.profile]
	if !known {
		accepted = s.Accepts(*p.Platform)
		if p.accepted == nil {
			p.accepted = map[unique.Handle[string]]bool{}
		}
		p.accepted[s.profile] = accepted
	}
	return accepted
}
