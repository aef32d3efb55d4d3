package control

import (
	"net/http"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
)

type snapshot struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
	position   string
}

func describeSnapshot(t service.Template) snapshot {
	return snapshot{t.ID, append([]string{}, t.Names...), position(t.Created, t.ID)}
}

func (s *server) snapshot(c call) error {
	request := struct {
		Name   string `json:"name"`
		Memory bool   `json:"memory"`
	}{Memory: true}
	if err := c.decode(&request); err != nil {
		return err
	} else if !request.Memory {
		return api.NotServed("a snapshot without memory")
	}
	template, err := s.service.Snapshot(c.Context(), c.tenant, c.id, request.Name)
	if err != nil {
		return err
	}
	api.Note(c.Context(), "template", template.ID)
	return c.reply(http.StatusCreated, describeSnapshot(template))
}

func (s *server) listSnapshots(c call) error {
	sandbox, name := c.URL.Query().Get("sandboxID"), c.URL.Query().Get("name")
	named := func(full string) bool {
		untagged, _, _ := strings.Cut(full, ":")
		return strings.EqualFold(name, full) || strings.EqualFold(name, untagged)
	}
	found := []snapshot{}
	for _, t := range s.service.Templates(c.tenant) {
		if t.Sandbox != "" && (sandbox == "" || sandbox == t.Sandbox) && (name == "" || name == t.ID || slices.ContainsFunc(t.Names, named)) {
			found = append(found, describeSnapshot(t))
		}
	}
	return replyPage(c, found, func(s snapshot) string { return s.position })
}

func (s *server) removeTemplate(c call) error {
	api.Note(c.Context(), "template", c.PathValue("template"))
	return c.done(s.service.RemoveTemplate(c.Context(), c.tenant, c.PathValue("template")))
}
