package envd

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	// maxWatchers is for each sandbox, and maxPolled is how many events one poll takes.
	maxWatchers = 64
	maxPolled   = 4096
	// watcherIdle is how long a watcher lasts that nobody polls.
	watcherIdle = time.Hour
)

type watchRequest struct {
	Path         string `json:"path"`
	Recursive    bool   `json:"recursive"`
	IncludeEntry bool   `json:"includeEntry"`
}

func (in *watchRequest) open(ctx context.Context, v *visit) (sandbox.Watcher, error) {
	return v.Guest.Watch(ctx, fromHome(in.Path), sandbox.WatchOptions{Access: v.as, Recursive: in.Recursive, WithInfo: in.IncludeEntry})
}

type fileEvent struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *entry `json:"entry,omitempty"`
}

func eventOf(e sandbox.FileEvent) *fileEvent {
	event := &fileEvent{Name: e.Path, Type: "EVENT_TYPE_" + strings.ToUpper(string(e.Op))}
	if e.Info != nil {
		event.Entry = entryOf(*e.Info)
	}
	return event
}

// watchMessage has one of its fields.
type watchMessage struct {
	Start     *empty     `json:"start,omitempty"`
	Event     *fileEvent `json:"filesystem,omitempty"`
	Keepalive *empty     `json:"keepalive,omitempty"`
}

func watchDir(ctx context.Context, v *visit, in *watchRequest, send func(watchMessage) error) error {
	w, err := in.open(ctx, v)
	if err != nil {
		return err
	}
	defer w.Close()
	for err = send(watchMessage{Start: &empty{}}); err == nil; {
		var e sandbox.FileEvent
		if e, err = w.Next(); err == nil && e.Op != sandbox.OpSync {
			err = send(watchMessage{Event: eventOf(e)})
		}
	}
	if errors.Is(err, io.EOF) && !gone(err) {
		return nil
	}
	return err
}

// watchers are those that callers poll. Events wait in the guest until then, so one
// that is forgotten costs the gateway no memory.
type watchers struct {
	mu        sync.Mutex
	bySandbox map[string]map[string]*watcher
}

type watcher struct {
	end    context.CancelFunc
	polled time.Time // belongs to watchers.mu

	mu sync.Mutex
	sandbox.Watcher
	// syncing says that the last poll was full before it came to its marker.
	syncing bool
	ended   error
}

type watcherID struct {
	ID string `json:"watcherId"`
}

func (ws *watchers) create(ctx context.Context, v *visit, in *watchRequest) (_ watcherID, err error) {
	lasting, end := context.WithCancel(context.Background())
	id, w := service.NewID(), &watcher{end: end, polled: time.Now()}
	defer context.AfterFunc(ctx, end)()
	if w.Watcher, err = in.open(lasting, v); err != nil {
		end()
		return watcherID{}, err
	}
	context.AfterFunc(lasting, func() { _ = w.Close() })
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if len(ws.bySandbox[v.ID]) >= maxWatchers {
		end()
		return watcherID{}, tenant.OverLimit("a sandbox may have %d watchers: stop some", maxWatchers)
	}
	if ws.bySandbox == nil {
		ws.bySandbox = map[string]map[string]*watcher{}
	}
	if ws.bySandbox[v.ID] == nil {
		ws.bySandbox[v.ID] = map[string]*watcher{}
	}
	ws.bySandbox[v.ID][id] = w
	return watcherID{id}, nil
}

func (ws *watchers) find(v *visit, id string) (*watcher, error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	w := ws.bySandbox[v.ID][id]
	if w == nil {
		return nil, api.Errorf(http.StatusNotFound, "watcher %.64q was not found", id)
	}
	w.polled = time.Now()
	return w, nil
}

// poll returns every change that was made before it was called.
func (ws *watchers) poll(ctx context.Context, v *visit, in *watcherID) (map[string][]*fileEvent, error) {
	w, err := ws.find(v, in.ID)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	defer context.AfterFunc(ctx, w.end)() // its events would be lost
	if !w.syncing {
		w.syncing, _ = true, w.Sync() // Next says why a watch has ended
	}
	events := []*fileEvent{}
	for held := 0; w.syncing && w.ended == nil && len(events) < maxPolled && held < maxGathered; {
		var e sandbox.FileEvent
		if e, w.ended = w.Next(); e.Op == sandbox.OpSync {
			w.syncing = false
		} else if w.ended == nil {
			events = append(events, eventOf(e))
		}
		if e.Info != nil {
			held += weight(*e.Info)
		}
	}
	if len(events) == 0 && w.ended != nil && (!errors.Is(w.ended, io.EOF) || gone(w.ended)) {
		return nil, api.Errorf(http.StatusNotFound, "the watch has ended, as it does at a pause or when events are lost: watch again")
	}
	return map[string][]*fileEvent{"events": events}, nil
}

func (ws *watchers) remove(_ context.Context, v *visit, in *watcherID) (empty, error) {
	w, err := ws.find(v, in.ID)
	if err == nil {
		ws.drop(func(_ string, other *watcher) bool { return other == w })
	}
	return empty{}, err
}

func (ws *watchers) drop(unwanted func(sandbox string, w *watcher) bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for sandbox, all := range ws.bySandbox {
		for id, w := range all {
			if unwanted(sandbox, w) {
				w.end()
				delete(all, id)
			}
		}
		if len(all) == 0 {
			delete(ws.bySandbox, sandbox)
		}
	}
}

func (ws *watchers) sweepLoop(ctx context.Context, sandboxes *service.Service) {
	for tick := time.Tick(time.Minute); ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case <-tick:
		}
		ws.drop(func(sandbox string, w *watcher) bool {
			_, err := sandboxes.Lookup(sandbox)
			return err != nil || ctx.Err() != nil || time.Since(w.polled) > watcherIdle
		})
	}
}
