package builds

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

type tagInfo struct {
	Tag       string    `json:"tag"`
	BuildID   string    `json:"buildID"`
	CreatedAt time.Time `json:"createdAt"`
}

func noTemplate(name string) error {
	return api.Errorf(http.StatusNotFound, "this key has no template %.100q", name)
}

func (b *Builds) tagsOf(t *tenant.Tenant, name string) (tags []tagInfo) {
	for _, template := range b.Service.Templates(t) {
		for _, full := range template.Names {
			if tag, ok := strings.CutPrefix(full, strings.ToLower(name)+":"); ok {
				tags = append(tags, tagInfo{tag, buildID(template.ID), template.Created})
			}
		}
	}
	slices.SortFunc(tags, func(x, y tagInfo) int { return strings.Compare(x.Tag, y.Tag) })
	return tags
}

func (b *Builds) exists(w http.ResponseWriter, r *http.Request, t *tenant.Tenant, name string) error {
	shared := false
	if len(b.tagsOf(t, name)) == 0 {
		template, err := b.Service.Find(r.Context(), t, name)
		if err != nil {
			return err
		}
		shared = template.Tenant == ""
	}
	return api.Reply(w, http.StatusOK, map[string]any{"templateID": name, "public": shared})
}

func (b *Builds) listTags(w http.ResponseWriter, t *tenant.Tenant, name string) error {
	tags := b.tagsOf(t, name)
	if len(tags) == 0 {
		return noTemplate(name)
	}
	return api.Reply(w, http.StatusOK, tags)
}

func (b *Builds) addTags(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
	var asked struct {
		Target string
		Tags   []string
	}
	if err := api.Decode(w, r, &asked); err != nil {
		return err
	}
	name, _, _ := strings.Cut(asked.Target, ":")
	name, tags, err := splitName(name, asked.Tags)
	if err != nil {
		return err
	} else if len(asked.Tags) == 0 {
		return badRequest("the request has no tags")
	}
	template, err := b.Service.Resolve(t, asked.Target)
	if err != nil || template.Tenant != t.ID {
		return noTemplate(asked.Target)
	}
	template.Names = slices.Compact(slices.Sorted(slices.Values(slices.Concat(template.Names, fullNames(name, tags)))))
	if len(template.Names) > maxTags+1 {
		return badRequest("a build may have %d tags: remove some", maxTags)
	}
	if err := b.record(r.Context(), t, template); err != nil {
		return err
	}
	return api.Reply(w, http.StatusCreated, map[string]any{"tags": tags, "buildID": buildID(template.ID)})
}

func (b *Builds) removeTags(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
	var asked struct {
		Name string
		Tags []string
	}
	if err := api.Decode(w, r, &asked); err != nil {
		return err
	}
	name, tags, err := splitName(asked.Name, asked.Tags)
	switch {
	case err != nil:
		return err
	case len(asked.Tags) == 0:
		return badRequest("the request has no tags")
	case len(b.tagsOf(t, name)) == 0:
		return noTemplate(name)
	}
	gone := fullNames(name, tags)
	for _, template := range b.Service.Templates(t) {
		if kept := slices.DeleteFunc(slices.Clone(template.Names), func(n string) bool { return slices.Contains(gone, n) }); len(kept) < len(template.Names) {
			template.Names = kept
			if err := b.record(r.Context(), t, template); err != nil {
				return err
			}
		}
	}
	return api.Reply(w, http.StatusNoContent, nil)
}

// record gives a template its names, and deletes the builds that are left with none,
// which no caller could reach or delete.
func (b *Builds) record(ctx context.Context, t *tenant.Tenant, template service.Template) error {
	if err := b.Service.AddTemplate(t, template); err != nil {
		return err
	}
	for _, old := range b.Service.Templates(t) {
		if len(old.Names) == 0 && old.Sandbox == "" {
			if err := b.Service.RemoveTemplate(ctx, t, old.ID); err != nil {
				b.Log.Warn("removing a build that has no name left", "error", err)
			}
		}
	}
	return nil
}
