package builds

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

const (
	defaultCPUs, maxCPUs                      = 2, 32
	defaultMemoryMB, minMemoryMB, maxMemoryMB = 1024, 128, 256 << 10
	defaultDiskMB, maxDiskMB                  = 8 << 10, 64 << 10
	maxTags                                   = 32
)

// Mount adds the routes.
func (b *Builds) Mount(router *api.Router) {
	router.Keyed("POST /v3/templates", b.request)
	router.Keyed("GET /templates/{template}/files/{hash}", b.offerUpload)
	router.Open("PUT /uploads/{tenant}/{hash}", func(w http.ResponseWriter, r *http.Request) error { return b.upload(w, r, router) })
	router.Keyed("POST /v2/templates/{template}/builds/{build}", b.trigger)
	router.Keyed("GET /templates/{template}/builds/{build}/status", b.report)
	router.Keyed("POST /templates/tags", b.addTags)
	router.Keyed("DELETE /templates/tags", b.removeTags)
	// One pattern, since /templates/aliases/tags would match two.
	router.Keyed("GET /templates/{first}/{second}", func(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
		switch first, second := r.PathValue("first"), r.PathValue("second"); {
		case first == "aliases":
			return b.exists(w, r, t, second)
		case second == "tags":
			return b.listTags(w, t, first)
		}
		return api.NotServed(r.Method + " " + r.URL.EscapedPath())
	})
}

func badRequest(format string, args ...any) error {
	return api.Errorf(http.StatusBadRequest, format, args...)
}

// splitName returns the name in NAME[:TAG], and its tag with more. With none, that is "default".
func splitName(text string, more []string) (name string, tags []string, _ error) {
	full, err := service.TemplateName(text)
	if err != nil {
		return "", nil, err
	} else if len(more) > maxTags {
		return "", nil, badRequest("there are %d tags, and the limit is %d", len(more), maxTags)
	}
	name, tag, _ := strings.Cut(full, ":")
	if len(more) == 0 || strings.Contains(text, ":") {
		tags = []string{tag}
	}
	for _, tag := range more {
		if _, err := service.TemplateName(name + ":" + tag); err != nil {
			return "", nil, err
		}
		if tag = strings.TrimSpace(tag); !slices.Contains(tags, tag) {
			tags = append(tags, tag)
		}
	}
	return name, tags, nil
}

func fullNames(name string, tags []string) (names []string) {
	for _, tag := range tags {
		names = append(names, name+":"+tag)
	}
	return names
}

func (b *Builds) request(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
	if err := b.Service.CheckStore(); err != nil {
		return err
	}
	var asked struct {
		Name, Alias             string
		Tags                    []string
		CPUCount                int
		MemoryMB, MinFreeDiskMB int64
	}
	if err := api.Decode(w, r, &asked); err != nil {
		return err
	}
	name, tags, err := splitName(cmp.Or(asked.Name, asked.Alias), asked.Tags)
	cpus, memory, disk := cmp.Or(asked.CPUCount, defaultCPUs), cmp.Or(asked.MemoryMB, defaultMemoryMB), max(asked.MinFreeDiskMB, defaultDiskMB)
	switch {
	case err != nil:
		return err
	case cpus < 1 || cpus > maxCPUs:
		return badRequest("cpuCount is between 1 and %d", maxCPUs)
	case memory < minMemoryMB || memory > maxMemoryMB:
		return badRequest("memoryMB is between %d and %d", minMemoryMB, maxMemoryMB)
	case disk > maxDiskMB:
		return badRequest("minFreeDiskMb is at most %d", maxDiskMB)
	case t.Limits.Builds == 0:
		return tenant.OverLimit("this key may run no builds")
	}
	next := &build{id: service.NewID(), name: name, tags: tags, cpus: cpus, memory: memory * units.MiB, disk: disk * units.MiB, state: waiting}
	b.remember(t, next)
	api.Note(r.Context(), "build", buildID(next.id))
	return api.Reply(w, http.StatusAccepted, map[string]any{
		"templateID": name, "buildID": buildID(next.id), "public": false, "names": []string{name}, "aliases": []string{name}, "tags": tags,
	})
}

func (b *Builds) named(r *http.Request, t *tenant.Tenant) (*build, error) {
	found := b.find(t, r.PathValue("build"))
	if found == nil || found.name != r.PathValue("template") {
		return nil, api.Errorf(http.StatusNotFound, "build %.64q was not found: the gateway keeps a key's last %d, until it restarts", r.PathValue("build"), keptBuilds)
	}
	api.Note(r.Context(), "build", buildID(found.id))
	return found, nil
}

func (b *Builds) trigger(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
	next, err := b.named(r, t)
	if err != nil {
		return err
	}
	j := &job{Builds: b, tenant: t, build: next}
	if err := api.Decode(w, r, &j.spec); err != nil {
		return err
	}
	api.Note(r.Context(), "base", fmt.Sprint(j.spec.FromImage, j.spec.FromTemplate))
	if err := j.check(r.Context()); err != nil {
		return err
	}
	if err := b.Service.CheckStored(t, 0); err != nil {
		return err
	}
	// A build's guest shares no pages, and may use all of its memory.
	if room, err := b.Room(); err == nil && !room.Memory.Holds(next.memory) {
		return &errkind.NoRoom{Resource: "memory", Detail: fmt.Sprintf("a build needs %s, and %s is free", units.FormatSize(next.memory), units.FormatSize(room.Memory.Free))}
	}
	if j.alone, err = b.begin(t, next); err != nil {
		return err
	}
	b.background.Go(j.run)
	return api.Reply(w, http.StatusAccepted, nil)
}

func (b *Builds) report(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
	found, err := b.named(r, t)
	if err != nil {
		return err
	}
	offset, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("logsOffset"), "0"))
	if err != nil || offset < 0 {
		return badRequest("logsOffset is a count of lines")
	}
	return api.Reply(w, http.StatusOK, found.status(offset))
}
