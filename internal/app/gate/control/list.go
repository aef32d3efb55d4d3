package control

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

const maxPage = 100

// Lister returns all of a tenant's sandboxes. They need no Guest.
type Lister func(context.Context, *tenant.Tenant) ([]service.Sandbox, error)

// MountLists adds only the routes that list sandboxes.
func MountLists(router *api.Router, all Lister) {
	for pattern, handle := range map[string]func(call) error{"GET /sandboxes": all.listRunning, "GET /v2/sandboxes": all.list} {
		router.Keyed(pattern, func(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error { return handle(call{r, w, t, ""}) })
	}
}

// filter chooses among a tenant's sandboxes.
type filter struct {
	metadata map[string]string
	states   []string
	template string
	after    time.Time
}

func parseFilter(query url.Values) (f filter, err error) {
	f.metadata, f.template = map[string]string{}, query.Get("template")
	for pair := range strings.SplitSeq(query.Get("metadata"), "&") {
		key, value, ok := strings.Cut(pair, "=")
		if ok {
			f.metadata[unescape(key)] = unescape(value)
		} else if pair != "" {
			return f, invalidf("the metadata filter %.100q is not KEY=VALUE", pair)
		}
	}
	f.states = strings.FieldsFunc(strings.ToLower(strings.Join(query["state"], ",")), func(c rune) bool { return c == ',' })
	for _, state := range f.states {
		if state != "running" && state != "paused" {
			return f, invalidf("there is no state %.100q: write running or paused", state)
		}
	}
	if text := query.Get("startedAfter"); text != "" {
		if f.after, err = time.Parse(time.RFC3339, text); err != nil {
			return f, invalidf("startedAfter %.100q is not a time like 2030-01-31T12:00:00Z", text)
		}
	}
	return f, nil
}

// unescape undoes the two layers that SDKs add, within the query's own.
func unescape(text string) string {
	for _, undo := range []func(string) (string, error){url.QueryUnescape, url.PathUnescape} {
		if plain, err := undo(text); err == nil {
			text = plain
		}
	}
	return text
}

func (f filter) match(box service.Sandbox) bool {
	for key, want := range f.metadata {
		if value, has := box.Metadata[key]; !has || value != want {
			return false
		}
	}
	return (len(f.states) == 0 || slices.Contains(f.states, state(box))) && !box.Started.Before(f.after) &&
		(f.template == "" || f.template == box.TemplateID || f.template == box.Template)
}

func (l Lister) find(c call, query url.Values) ([]listed, error) {
	f, err := parseFilter(query)
	if err != nil {
		return nil, err
	}
	all, err := l(c.Context(), c.tenant)
	found := []listed{}
	for _, box := range all {
		if f.match(box) {
			found = append(found, listing(box))
		}
	}
	return found, err
}

func (l Lister) list(c call) error {
	found, err := l.find(c, c.URL.Query())
	if err != nil {
		return err
	}
	return replyPage(c, found, func(l listed) string { return position(l.StartedAt, l.SandboxID) })
}

func (l Lister) listRunning(c call) error {
	found, err := l.find(c, url.Values{"state": {"running"}, "metadata": c.URL.Query()["metadata"]})
	if err != nil {
		return err
	}
	return c.reply(http.StatusOK, found)
}

// position sorts as text. It is also a page's token, which so outlasts its item.
func position(t time.Time, id string) string { return fmt.Sprintf("%020d-%.8s", t.UnixNano(), id) }

// replyPage answers with the items that follow the request's token, by default newest first.
func replyPage[T any](c call, items []T, positionOf func(T) string) error {
	query := c.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage)))
	if err != nil || limit < 1 {
		return invalidf("limit %.100q is not a number from 1 to %d", query.Get("limit"), maxPage)
	}
	direction, ok := map[string]int{"": -1, "desc": -1, "asc": 1}[strings.ToLower(query.Get("order"))]
	if !ok {
		return invalidf("there is no order %.100q: write asc or desc", query.Get("order"))
	}
	if token := query.Get("nextToken"); token != "" {
		digits, _, _ := strings.Cut(token, "-")
		if _, err := strconv.ParseUint(digits, 10, 64); err != nil {
			return invalidf("nextToken %.100q is not one that this gateway gave", token)
		}
		items = slices.DeleteFunc(items, func(item T) bool { return direction*strings.Compare(positionOf(item), token) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return direction * strings.Compare(positionOf(a), positionOf(b)) })
	if limit = min(limit, maxPage); len(items) > limit {
		items = items[:limit]
		c.w.Header().Set("X-Next-Token", positionOf(items[limit-1]))
	}
	return c.reply(http.StatusOK, items)
}
