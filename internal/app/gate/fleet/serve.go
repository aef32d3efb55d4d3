package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/envd"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

// question is a Front's own request of a node.
type question struct {
	Tenant string                         `json:"tenant,omitempty"`
	Stored []cluster.Entry[cluster.Moved] `json:"stored,omitempty"`
	// Method and Query are those of a signed URL.
	Method string     `json:"method,omitempty"`
	Query  url.Values `json:"query,omitempty"`
}

// The paths of questions. Each is answered with sandboxes.
const (
	// askHeld is for a Tenant's sandboxes on the node, and askStored for those of Stored.
	askHeld   = "/held"
	askStored = "/stored"
	// askSigner is for the one that signed a URL.
	askSigner = "/signer"
	// askDiscard ends those of Stored.
	askDiscard = "/discard"
)

// Handler serves Fronts. routes has the routes of a gateway on Sandboxes.
func (n *Node) Handler(routes http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var call relayed
		if json.Unmarshal([]byte(r.Header.Get(relayHeader)), &call) != nil {
			n.answer(w, r)
			return
		}
		out := &outcomeWriter{ResponseWriter: w, node: n, id: call.Sandbox}
		r = r.Clone(context.WithValue(r.Context(), outcomeKey{}, &out.outcome))
		if r.RemoteAddr = call.From; !call.TLS {
			r.TLS = nil
		}
		r.Header.Del(relayHeader)
		r.Header.Del("Expect")
		if err := n.pass(out, r, call, routes); err != nil {
			if _, explained := errors.AsType[*api.Error](err); !explained && r.Context().Err() == nil {
				n.Log.Warn("looking for a stored sandbox", "error", err)
				err = unavailable("the sandbox's record cannot be read now: the log of node " + n.Membership.Name + " has the reason")
			}
			api.Fail(out, r, err)
		}
	})
}

func (n *Node) pass(w http.ResponseWriter, r *http.Request, call relayed, routes http.Handler) error {
	ctx := r.Context()
	if _, known := n.catalog.table.Get(call.Owned); call.Tenant != "" && !known {
		n.catalog.refresh(ctx, call.Tenant)
	}
	if id := call.Sandbox; id != "" {
		waited, err := n.traffic.enter(ctx, id)
		if err != nil {
			return err
		}
		defer n.traffic.leave(id, n.dismiss)
		_, gone := n.service.Lookup(id)
		if phase := n.ledger.get(id).Phase; phase == leaving || gone != nil && (waited || phase == taking && !call.Stored) {
			return conclude(ctx, moved, errMoving)
		}
		if call.Stored {
			if err := n.admit(ctx, id); err != nil {
				return err
			}
		}
	}
	routes.ServeHTTP(w, r)
	return nil
}

// outcomeWriter adds the outcome to a failure, and lets no guest add one to its own answer.
type outcomeWriter struct {
	http.ResponseWriter
	node    *Node
	id      string
	outcome atomic.Value
}

func (w *outcomeWriter) WriteHeader(status int) {
	if w.Header().Del(outcomeHeader); status >= http.StatusBadRequest {
		if outcome, ok := w.outcome.Load().(string); ok {
			w.Header().Set(outcomeHeader, outcome)
		} else if _, err := w.node.service.Lookup(w.id); err != nil && w.id != "" {
			w.Header().Set(outcomeHeader, absent)
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *outcomeWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (n *Node) answer(w http.ResponseWriter, r *http.Request) {
	var q question
	var found []service.Sandbox
	ctx, err := r.Context(), json.NewDecoder(r.Body).Decode(&q)
	switch {
	case err != nil:
	case r.URL.Path == askHeld:
		found, err = n.service.List(ctx, &tenant.Tenant{ID: q.Tenant})
	case r.URL.Path == askStored:
		found, err = n.describeStored(ctx, q.Stored)
	case r.URL.Path == askSigner:
		if record, ok := envd.Signer(n.service.Records(), q.Method, q.Query); ok {
			found = append(found, service.Sandbox{Record: record})
		}
	case r.URL.Path == askDiscard:
		for _, e := range q.Stored {
			if failure := n.discard(ctx, e); !lost(failure) {
				err = errors.Join(err, failure)
			}
		}
	default:
		err = errors.New("there is no such question")
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	for i := range found {
		box := &found[i]
		box.Guest, box.AccessToken, box.TrafficToken, box.Network = nil, "", "", service.Network{}
	}
	_ = api.Reply(w, http.StatusOK, found) // the Front has gone
}

// describeStored leaves out a sandbox whose record cannot be read, so that it hides no other.
func (n *Node) describeStored(ctx context.Context, entries []cluster.Entry[cluster.Moved]) (found []service.Sandbox, _ error) {
	records := make([]sealed, len(entries))
	var reading errgroup.Group
	reading.SetLimit(16)
	for i, e := range entries {
		reading.Go(func() (err error) {
			if records[i], err = n.vault.get(ctx, e.Value.Ref); err != nil && ctx.Err() == nil {
				n.Log.Warn("listing a stored sandbox", "error", err)
			}
			return ctx.Err()
		})
	}
	err := reading.Wait()
	for _, s := range records {
		if box, lives := service.Stored(s.Record, s.Paused); lives && box.ID != "" {
			found = append(found, box)
		}
	}
	return found, err
}
