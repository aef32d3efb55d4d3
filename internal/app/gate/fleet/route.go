package fleet

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"hash/crc32"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

var (
	errNoNodes = unavailable("the fleet has no node")
	errNoFit   = api.Errorf(http.StatusServiceUnavailable, "no node serves this template: build it again if it is yours, or else ask the fleet's operator")
)

// need says what a node must have to start one of a tenant's templates, or one of the operator's.
func (f *Front) need(ctx context.Context, t *tenant.Tenant, template string) (cluster.Need, relayed, error) {
	name, _ := service.TemplateName(template) // a bad one matches nothing
	name = strings.TrimSuffix(name, ":default")
	own, ok := service.Choose(f.catalog.Templates(t.ID), template)
	if !ok && f.members.Knows(name) {
		return cluster.Need{Template: name}, relayed{}, nil
	}
	if !ok && f.guesses.Allow() {
		f.catalog.refresh(ctx, t.ID)
		own, ok = service.Choose(f.catalog.Templates(t.ID), template)
	}
	if !ok {
		return cluster.Need{}, relayed{}, api.Errorf(http.StatusNotFound, "template %.100q was not found", template)
	}
	e, _ := f.catalog.table.Get(own.ID)
	return cluster.Need{Platform: e.Value.Platform, Memory: e.Value.Memory}, relayed{Tenant: t.ID, Owned: own.ID}, nil
}

// place tries one node after another. If one started a sandbox and died, its time-out ends it.
func (c *call) place(need cluster.Need, what relayed) (last answer, _ *cluster.Member) {
	last.err = errNoRoom
	for faults := 0; len(need.Exclude) < maxTries && faults < maxFaults; {
		node, err := c.members.Pick(need)
		if err != nil {
			if _, none := c.members.Pick(cluster.Need{}); len(need.Exclude) == 0 && none == nil {
				last.err = errNoFit
			}
			break
		}
		a := c.send(node, what)
		if a.err == nil && a.outcome == "" || !c.rewind() {
			last.drop()
			return a, node
		}
		if need.Exclude = append(need.Exclude, node.Name); a.err == nil {
			last.drop()
			if last = a; a.response.StatusCode != http.StatusTooManyRequests {
				faults++
			}
		}
	}
	return last, nil
}

func (c *call) create(r *http.Request, t *tenant.Tenant) answer {
	var asked struct{ TemplateID string }
	if err := api.DecodeFrom(bytes.NewReader(c.body), &asked); err != nil {
		return answer{err: err}
	}
	need, what, err := c.need(r.Context(), t, cmp.Or(asked.TemplateID, "base"))
	if err != nil {
		return answer{err: err}
	}
	settle, err := c.reserve(r.Context(), t)
	if err != nil {
		return answer{err: err}
	}
	a, node := c.place(need, what)
	if node == nil || a.err != nil || a.response.StatusCode != http.StatusCreated {
		settle("", 0)
	} else {
		settle(node.Name, cmp.Or(need.Memory, node.Templates[need.Template].Memory))
	}
	return a
}

// holder returns the node that has a sandbox, by its record e or else by its id.
func (f *Front) holder(id string, e cluster.Entry[cluster.Moved]) (*cluster.Member, bool) {
	if e.Revision != 0 {
		return f.members.Get(e.Value.Node)
	}
	return f.members.ByTag(id[max(0, len(id)-cluster.TagLength):])
}

func isStored(e cluster.Entry[cluster.Moved]) bool { return e.Revision != 0 && e.Value.Node == "" }

// toSandbox goes by the view, and asks the API server only if that leads nowhere.
func (c *call) toSandbox(id string) answer {
	e, _ := c.moved.Get(cluster.MovedName(id))
	var refused []string
	for try := 1; ; try++ {
		node, known := c.holder(id, e)
		if isStored(e) {
			node, known = c.pickAny(cluster.Need{Platform: e.Value.Platform, Memory: e.Value.Memory, Exclude: refused})
		}
		a := answer{err: errNoRoom, outcome: absent}
		if known {
			a = c.send(node, relayed{Sandbox: id, Stored: isStored(e)})
		}
		if a.err == nil && a.outcome == "" || try == maxTries || !c.rewind() {
			return a
		}
		wasStored := isStored(e)
		if wasStored && known && (a.err != nil || a.outcome == declined) {
			refused = append(refused, node.Name)
		}
		e = c.reread(id, a.outcome == moved || wasStored)
		next, nextKnown := c.holder(id, e)
		switch {
		case isStored(e) && wasStored && !known:
			return a
		case isStored(e) && wasStored && a.outcome == declined:
			if _, more := c.pickAny(cluster.Need{Exclude: refused}); !more {
				return a // which has the reason
			}
		case a.err != nil && !errors.Is(a.err, errUnsent) && known && e.Value.Node == node.Name:
			return a // it resumed the sandbox, and may have done the rest
		case isStored(e), wasStored, nextKnown && (!known || next.Name != node.Name):
		case !nextKnown, a.err != nil && next.Drained:
			a.drop()
			return c.toAny() // no node has it, and each knows how to say so
		default:
			return a
		}
		a.drop()
	}
}

// reread falls back on the view. Anyone can name an id, so unless there is a reason to
// think that it has moved, the API server is asked only so often.
func (c *call) reread(id string, likely bool) cluster.Entry[cluster.Moved] {
	name := cluster.MovedName(id)
	if likely || c.guesses.Allow() {
		ctx, cancel := context.WithTimeout(c.out.Context(), recordTimeout/2)
		defer cancel()
		if e, err := c.moved.Read(ctx, name); err == nil {
			return e
		} else if errors.Is(err, errkind.ErrNotFound) {
			return cluster.Entry[cluster.Moved]{Name: name}
		}
	}
	e, _ := c.moved.Get(name)
	return e
}

// pickAny takes a node that does not fit if none does, which can still describe or end a stored sandbox.
func (f *Front) pickAny(need cluster.Need) (*cluster.Member, bool) {
	if node, err := f.members.Pick(need); err == nil {
		return node, true
	}
	for _, node := range f.heard() {
		if !slices.Contains(need.Exclude, node.Name) {
			return node, true
		}
	}
	return nil, false
}

// heard returns the nodes that may answer.
func (f *Front) heard() []*cluster.Member {
	return slices.DeleteFunc(f.members.All(), func(m *cluster.Member) bool { return f.members.Silent(m.Name) })
}

func (c *call) toAny() answer {
	var tried []string
	for len(tried) < maxTries {
		node, ok := c.pickAny(cluster.Need{Exclude: tried})
		if !ok {
			break
		}
		if a := c.send(node, relayed{}); a.err == nil || !c.rewind() {
			return a
		}
		tried = append(tried, node.Name)
	}
	return answer{err: errNoNodes}
}

// homes orders the nodes for a tenant, alike on every Front, so that its uploads, its
// builds and its cache of steps are in one place.
func (f *Front) homes(tenant string) []*cluster.Member {
	nodes, ranks := f.heard(), map[string]string{}
	for _, node := range nodes {
		sum := sha256.Sum256([]byte(tenant + " " + node.Name))
		ranks[node.Name] = string(sum[:])
	}
	slices.SortFunc(nodes, func(a, b *cluster.Member) int { return strings.Compare(ranks[a.Name], ranks[b.Name]) })
	return nodes
}

// inTurn sends the call to each of nodes, until one answers with other than skipped.
func (c *call) inTurn(nodes []*cluster.Member, what relayed, skipped int) (last answer) {
	last.err = errNoNodes
	for _, node := range nodes[:min(len(nodes), maxTries)] {
		a := c.send(node, what)
		if errors.Is(a.err, errUnsent) && c.rewind() {
			continue
		}
		if last.drop(); a.err != nil || a.response.StatusCode != skipped || !c.rewind() {
			return a
		}
		last = a
	}
	return last
}

func (c *call) toHome(tenant string, what relayed) answer {
	return c.inTurn(slices.DeleteFunc(c.homes(tenant), func(m *cluster.Member) bool { return m.Draining }), what, 0)
}

func (c *call) templates(_ *http.Request, t *tenant.Tenant) answer {
	return c.toHome(t.ID, relayed{Tenant: t.ID})
}

// build finds one that began before a node joined, or was cordoned.
func (c *call) build(_ *http.Request, t *tenant.Tenant) answer {
	return c.inTurn(c.homes(t.ID), relayed{}, http.StatusNotFound)
}

const sessionHeader = "Mcp-Session-Id"

// session keeps an MCP session on one node, whose tag its id carries.
func (c *call) session(r *http.Request, t *tenant.Tenant) (a answer) {
	var node *cluster.Member
	if given := r.Header.Get(sessionHeader); given == "" {
		need, what, _ := c.need(r.Context(), t, cmp.Or(r.URL.Query().Get("template"), "base")) // any node can tell a tool that there is none
		a, node = c.place(need, what)
	} else {
		tag, id, _ := strings.Cut(given, ".")
		c.out.Header.Set(sessionHeader, id)
		if node, _ = c.members.ByTag(tag); node != nil {
			a = c.send(node, relayed{})
		}
		if node == nil || errors.Is(a.err, errUnsent) { // upon which a client begins another
			return answer{err: api.Errorf(http.StatusNotFound, "the session was not found")}
		}
	}
	if node != nil && a.err == nil && a.response.Header.Get(sessionHeader) != "" {
		a.response.Header.Set(sessionHeader, cluster.Tag(node.Name)+"."+a.response.Header.Get(sessionHeader))
	}
	return a
}

// signed asks every node for the sandbox of a URL that names none.
func (c *call) signed(r *http.Request) answer {
	if r.Method == http.MethodOptions {
		return c.toAny()
	}
	// One caller cannot use up the searches of all.
	caller, _, _ := net.SplitHostPort(r.RemoteAddr)
	if !c.callers[crc32.ChecksumIEEE([]byte(caller))%callerGroups].Allow() || !c.searches.Allow() {
		return answer{err: &api.Error{Code: http.StatusTooManyRequests, Message: "too many signed URLs name no sandbox: use the host 49983-ID.DOMAIN", Retry: true}}
	}
	if found := c.askEach(r.Context(), c.heard(), askSigner, question{Method: r.Method, Query: r.URL.Query()}); len(found) > 0 {
		return c.toSandbox(found[0].ID)
	}
	return c.toAny()
}
