package clustertest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// The starts of paths in the chart's namespace.
const (
	Ours = "/apis/sbxkit.github.io/v1alpha1/namespaces/" + Namespace + "/"
	Core = "/api/v1/namespaces/" + Namespace + "/"
)

// Call asks the API server as its administrator. A PATCH applies YAML, as `kubectl
// apply --server-side` does, and any other body is JSON. headers are names and values in turn.
func (s *Server) Call(method, path, body string, headers ...string) ([]byte, error) {
	contentType := "application/json"
	if method == http.MethodPatch {
		contentType, path = "application/apply-patch+yaml", path+"?fieldManager=test&force=true&fieldValidation=Strict"
	}
	request, err := http.NewRequest(method, "https://"+s.address+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	for pair := range slices.Chunk(append([]string{"Authorization", "Bearer " + s.token, "Content-Type", contentType}, headers...), 2) {
		request.Header.Set(pair[0], pair[1])
	}
	reply, err := s.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	data, err := io.ReadAll(reply.Body)
	if reply.StatusCode >= http.StatusBadRequest {
		return nil, fmt.Errorf("%s %s: %s: %s", method, path, reply.Status, data)
	}
	return data, err
}

// Do is a Call that must succeed. It decodes the answer, unless into is nil.
func (s *Server) Do(method, path, body string, into any, headers ...string) {
	s.t.Helper()
	data, err := s.Call(method, path, body, headers...)
	if fatal.If(s.t, err); into != nil {
		fatal.If(s.t, json.Unmarshal(data, into))
	}
}

// SetNode makes a Node, or changes it. labels are YAML, such as "zone: a, size: large".
func (s *Server) SetNode(name, labels string, cordoned bool) {
	s.t.Helper()
	s.Do(http.MethodPatch, "/api/v1/nodes/"+name,
		fmt.Sprintf("{apiVersion: v1, kind: Node, metadata: {name: %s, labels: {%s}}, spec: {unschedulable: %t}}", name, labels, cordoned), nil)
}

// SetTemplate makes a SandboxTemplate, or changes it. spec is YAML, such as `ref: "REF", pool: 1`.
func (s *Server) SetTemplate(name, spec string) error {
	_, err := s.Call(http.MethodPatch, Ours+"sandboxtemplates/"+name,
		fmt.Sprintf("{apiVersion: sbxkit.github.io/v1alpha1, kind: SandboxTemplate, metadata: {name: %s}, spec: {%s}}", name, spec))
	return err
}

// AwaitTemplate returns a SandboxTemplate's status once that is of its present spec, and done accepts it.
func (s *Server) AwaitTemplate(name string, done func(cluster.TemplateStatus) bool) (status cluster.TemplateStatus) {
	s.t.Helper()
	Await(s.t, func() error {
		var template struct {
			Metadata struct{ Generation int64 }
			Status   cluster.TemplateStatus
		}
		s.Do(http.MethodGet, Ours+"sandboxtemplates/"+name, "", &template)
		if status = template.Status; status.ObservedGeneration != template.Metadata.Generation || !done(status) {
			return fmt.Errorf("the status of %s is %+v", name, status)
		}
		return nil
	})
	return status
}

// Events returns "REASON: MESSAGE" for each event about an object.
func (s *Server) Events(name string) (lines []string) {
	s.t.Helper()
	var events struct {
		Items []struct{ Reason, Message string }
	}
	s.Do(http.MethodGet, Core+"events?fieldSelector=involvedObject.name="+name, "", &events)
	for _, event := range events.Items {
		lines = append(lines, event.Reason+": "+event.Message)
	}
	return lines
}

var requestsLine = regexp.MustCompile(`(?m)^apiserver_request_total\{.*group="sbxkit.github.io",resource="(\w+)",.*verb="(\w+)".*\} (\S+)$`)

// Requests counts the calls about our resources since the API server started, but for
// watches. Its keys are such as "PUT sandboxnodes".
func (s *Server) Requests() map[string]int {
	s.t.Helper()
	page, err := s.Call(http.MethodGet, "/metrics", "")
	counts := map[string]int{}
	for _, match := range requestsLine.FindAllStringSubmatch(string(page), -1) {
		count, unparsed := strconv.ParseFloat(match[3], 64)
		if err = cmp.Or(err, unparsed); match[2] != "WATCH" {
			counts[match[2]+" "+match[1]] += int(count)
		}
	}
	fatal.If(s.t, err)
	return counts
}

// Await returns when check passes. It gives up only after far longer than the busiest machine needs.
func Await(t testing.TB, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(5 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		if err := check(); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatal(err)
		}
	}
}
