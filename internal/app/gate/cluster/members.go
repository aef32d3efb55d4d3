package cluster

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"time"
	"unique"
)

// suspectFor is how long a node that did not answer is picked last.
const suspectFor = 15 * time.Second

// Members is a view of the nodes, arranged for placement. None of its methods calls
// the API server, and the Members that they return are not to be changed.
// It is safe for concurrent use.
type Members struct {
	// Changed is raised at each change, for one reader.
	Changed Signal

	mu    sync.Mutex
	byTag map[string]*seat
	// open nodes are not draining. Of those, some serve a template, and some of these have one waiting.
	open          seats
	serving, warm map[string]*seats
	uses          map[string]Use
	// reports counts the members that have been given each template.
	reports map[string]int
	// listened is the clock of silence. It runs only while the API server is known
	// to be there, so that an outage makes no node silent, then or afterwards.
	listened time.Duration
	lastNews time.Time
}

// seat is a member, and what this process has sent it since it last published.
type seat struct {
	*Member
	profile      unique.Handle[string]
	heard        time.Duration
	suspectUntil time.Time
	free         int64
	taken        map[string]int
}

// WatchMembers returns once the view is filled, and keeps it so until ctx ends.
func WatchMembers(ctx context.Context, c *Cluster) (*Members, error) {
	table, err := Watch(ctx, c.Members)
	if err != nil {
		return nil, err
	}
	m := &Members{
		Changed: NewSignal(), byTag: map[string]*seat{}, serving: map[string]*seats{}, warm: map[string]*seats{}, uses: map[string]Use{}, reports: map[string]int{},
	}
	table.Listen(m.set)
	table.Notify(m.Changed)
	return m, nil
}

func (m *Members) set(name string, member *Member) {
	var next *seat
	if member != nil {
		profile, _ := json.Marshal([]any{member.Profile, member.AllowEmulated, member.AllowOtherHost}) // it came from JSON
		next = &seat{Member: member, profile: unique.Make(string(profile)), free: member.Room.Memory}
	}
	tag := Tag(name)
	m.mu.Lock()
	defer m.mu.Unlock()
	if old := m.byTag[tag]; old != nil {
		delete(m.byTag, tag)
		m.count(old, -1)
		m.open.remove(old)
		for template := range old.Templates {
			leave(m.serving, template, old)
			leave(m.warm, template, old)
		}
	}
	if next == nil {
		return
	}
	m.byTag[tag], next.heard = next, m.listen()
	if m.count(next, 1); next.Draining {
		return
	}
	m.open.add(next)
	for template, report := range next.Templates {
		if report.Version != "" {
			enter(m.serving, template, next)
		}
		if report.Version != "" && report.Idle > 0 {
			enter(m.warm, template, next)
		}
	}
}

func (m *Members) count(s *seat, sign int) {
	for template := range s.Templates {
		if m.reports[template] += sign; m.reports[template] == 0 {
			delete(m.reports, template)
		}
	}
	for tenant, use := range s.Uses {
		if m.uses[tenant] = m.uses[tenant].plus(sign, use); m.uses[tenant] == (Use{}) {
			delete(m.uses, tenant)
		}
	}
}

// Get returns a member by its name.
func (m *Members) Get(name string) (*Member, bool) { return m.ByTag(Tag(name)) }

// ByTag returns a member by its Tag.
func (m *Members) ByTag(tag string) (*Member, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.byTag[tag]; s != nil {
		return s.Member, true
	}
	return nil, false
}

// All returns the members in order of name, with those that drain or are silent.
func (m *Members) All() (all []*Member) {
	m.mu.Lock()
	for _, s := range m.byTag {
		all = append(all, s.Member)
	}
	m.mu.Unlock()
	slices.SortFunc(all, func(a, b *Member) int { return strings.Compare(a.Name, b.Name) })
	return all
}

// Knows reports whether any member was given one of the operator's templates, though none may serve it now.
func (m *Members) Knows(template string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.reports[template] > 0
}

// Use sums what the nodes last published of a tenant.
func (m *Members) Use(tenant string) Use {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.uses[tenant]
}

// Suspect notes that a node did not answer or was full, so that others are picked before it for a while.
func (m *Members) Suspect(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.byTag[Tag(name)]; s != nil {
		s.suspectUntil = time.Now().Add(suspectFor)
	}
}

func (m *Members) listen() time.Duration {
	m.listened, m.lastNews = m.listened+min(time.Since(m.lastNews), RenewInterval), time.Now()
	return m.listened
}

// Connected says that the API server is there now, though no node may have news.
func (m *Members) Connected() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listen()
}

// Silent reports whether a node has not been heard of for SilentAfter, though it could have been.
func (m *Members) Silent(name string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.byTag[Tag(name)]
	return s == nil || m.silent(s)
}

func (m *Members) silent(s *seat) bool { return m.listened-s.heard > SilentAfter }

// seats is a set whose members can be drawn at random.
type seats struct {
	list  []*seat
	index map[*seat]int
}

func (s *seats) add(added *seat) {
	if s.index == nil {
		s.index = map[*seat]int{}
	}
	s.index[added], s.list = len(s.list), append(s.list, added)
}

func (s *seats) remove(gone *seat) {
	if i, ok := s.index[gone]; ok {
		last := len(s.list) - 1
		s.list[i], s.index[s.list[last]] = s.list[last], i
		s.list = slices.Delete(s.list, last, last+1)
		delete(s.index, gone)
	}
}

func enter(sets map[string]*seats, template string, s *seat) {
	if sets[template] == nil {
		sets[template] = &seats{}
	}
	sets[template].add(s)
}

func leave(sets map[string]*seats, template string, s *seat) {
	if set := sets[template]; set != nil {
		if set.remove(s); len(set.list) == 0 {
			delete(sets, template)
		}
	}
}
