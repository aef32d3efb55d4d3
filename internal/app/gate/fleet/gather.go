package fleet

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

const (
	// askTimeout is how long one node may keep the answers of all the others waiting.
	askTimeout = 10 * time.Second
	maxAsked   = 128
)

func (f *Front) fetch(request *http.Request, into any) error {
	response, err := f.transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, 1000)) // the status says enough
		return fmt.Errorf("%s: %s", response.Status, bytes.TrimSpace(text))
	}
	return json.NewDecoder(response.Body).Decode(into)
}

func (f *Front) ask(ctx context.Context, node *cluster.Member, path string, q question) (found []service.Sandbox, _ error) {
	body, err := json.Marshal(q)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+node.Address+path, bytes.NewReader(body))
	if err == nil {
		request.Header["Idempotency-Key"] = nil // so it is sent again if a kept connection has closed
		err = f.fetch(request, &found)
	}
	return found, err
}

// askAny tries one node after another.
func (f *Front) askAny(ctx context.Context, path string, q question) (found []service.Sandbox, err error) {
	err = errNoNodes
	for tried := []string{}; err != nil && len(tried) < maxTries && ctx.Err() == nil; {
		node, ok := f.pickAny(cluster.Need{Exclude: tried})
		if !ok {
			break
		}
		found, err = f.ask(ctx, node, path, q)
		tried = append(tried, node.Name)
	}
	return found, err
}

// atEach leaves out a node that does not answer, and names it in the audit log.
func atEach[T any](ctx context.Context, nodes []*cluster.Member, do func(context.Context, *cluster.Member) (T, error)) (all []T) {
	var asking errgroup.Group
	var mu sync.Mutex
	var silent []string
	asking.SetLimit(maxAsked)
	for _, node := range nodes {
		asking.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, askTimeout)
			defer cancel()
			result, err := do(ctx, node)
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				all = append(all, result)
			} else {
				silent = append(silent, node.Name)
			}
			return nil
		})
	}
	if _ = asking.Wait(); len(silent) > 0 { // none fails
		api.Note(ctx, "unanswered", strings.Join(silent, " "))
	}
	return all
}

func (f *Front) askEach(ctx context.Context, nodes []*cluster.Member, path string, q question) []service.Sandbox {
	return slices.Concat(atEach(ctx, nodes, func(ctx context.Context, node *cluster.Member) ([]service.Sandbox, error) {
		return f.ask(ctx, node, path, q)
	})...)
}

// list looks at the store's before and after it asks the nodes, so that it misses none on its way.
func (f *Front) list(ctx context.Context, t *tenant.Tenant) ([]service.Sandbox, error) {
	stored, all := map[string]cluster.Entry[cluster.Moved]{}, map[string]service.Sandbox{}
	look := func() {
		for _, e := range f.moved.List() {
			if isStored(e) && e.Value.Tenant == t.ID {
				stored[e.Name] = e
			}
		}
	}
	look()
	held := f.askEach(ctx, f.heard(), askHeld, question{Tenant: t.ID})
	look()
	for _, box := range held {
		all[box.ID] = box
		delete(stored, cluster.MovedName(box.ID))
	}
	if len(stored) > 0 {
		found, err := f.askAny(ctx, askStored, question{Stored: slices.Collect(maps.Values(stored))})
		if err != nil {
			return nil, err
		}
		for _, box := range found {
			if box.Tenant == t.ID {
				all[box.ID] = box
			}
		}
	}
	return slices.Collect(maps.Values(all)), ctx.Err()
}

// latestMetrics passes the call to each node that has one of its sandboxes.
func (f *Front) latestMetrics(w http.ResponseWriter, r *http.Request, _ *tenant.Tenant) error {
	const maxIDs = 100
	ids, nodes := strings.Split(strings.Join(r.URL.Query()["sandbox_ids"], ","), ","), map[string]*cluster.Member{}
	if len(ids) > maxIDs {
		return api.Errorf(http.StatusBadRequest, "sandbox_ids may list up to %d sandboxes", maxIDs)
	}
	for _, id := range ids {
		e, _ := f.moved.Get(cluster.MovedName(id))
		if node, ok := f.holder(id, e); ok {
			nodes[node.Name] = node
		}
	}
	type metrics struct {
		Sandboxes map[string]json.RawMessage `json:"sandboxes"`
	}
	header, _ := json.Marshal(relayed{From: r.RemoteAddr}) // texts always encode
	merged := metrics{map[string]json.RawMessage{}}
	for _, part := range atEach(r.Context(), slices.Collect(maps.Values(nodes)), func(ctx context.Context, node *cluster.Member) (part metrics, err error) {
		out := r.Clone(ctx)
		out.URL.Scheme, out.URL.Host, out.Body, out.ContentLength, out.TransferEncoding = "https", node.Address, nil, 0, nil
		out.Header.Set(relayHeader, string(header))
		err = f.fetch(out, &part)
		return part, err
	}) {
		maps.Copy(merged.Sandboxes, part.Sandboxes)
	}
	return api.Reply(w, http.StatusOK, merged)
}

func (f *Front) sweep(ctx context.Context) error {
	doomed := slices.DeleteFunc(f.moved.List(), func(e cluster.Entry[cluster.Moved]) bool {
		_, err := f.keys.Find(e.Value.Tenant)
		over := !e.Value.Ends.IsZero() && time.Now().After(e.Value.Ends)
		return !isStored(e) || !over && !errors.Is(err, tenant.ErrUnknown)
	})
	if len(doomed) == 0 {
		return nil
	}
	_, err := f.askAny(ctx, askDiscard, question{Stored: doomed})
	return err
}
