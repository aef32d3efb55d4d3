package e2e

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// ask returns the status and the body of an answer. headers are names and values in turn.
func (g *gateway) ask(route, body string, headers ...string) string {
	t := g.n.t
	t.Helper()
	method, path, _ := strings.Cut(route, " ")
	request := must1(http.NewRequestWithContext(t.Context(), method, g.url+path, strings.NewReader(body)))(t)
	request.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	reply := must1(http.DefaultClient.Do(request))(t) //nolint:bodyclose // it is, below
	defer reply.Body.Close()
	return fmt.Sprint(reply.StatusCode, " ", string(must1(io.ReadAll(reply.Body))(t)))
}

// as is ask with a key.
func (g *gateway) as(key, route, body string) string {
	g.n.t.Helper()
	return g.ask(route, body, "X-API-Key", key)
}

// remoteSandbox is what a gateway says of a sandbox, or of a snapshot.
type remoteSandbox struct{ SandboxID, EnvdAccessToken, TrafficAccessToken, SnapshotID string }

func (g *gateway) made(key, route, body string) (s remoteSandbox) {
	g.n.t.Helper()
	answer := g.as(key, route, body)
	if text, ok := strings.CutPrefix(answer, "201 "); !ok || json.Unmarshal([]byte(text), &s) != nil {
		g.n.t.Fatalf("%s: %s", route, answer)
	}
	return s
}

func (g *gateway) create(key string) remoteSandbox {
	g.n.t.Helper()
	return g.made(key, "POST /v2/sandboxes", `{"templateID": "busybox", "timeout": 3600}`)
}

func (g *gateway) inside(s remoteSandbox, route, body string) string {
	g.n.t.Helper()
	return g.ask(route, body, "E2b-Sandbox-Id", s.SandboxID, "X-Access-Token", s.EnvdAccessToken)
}

// build makes the template "built", with a copy of its parent's note, and returns a request for a sandbox of it.
func (g *gateway) build(parent string) string {
	t := g.n.t
	t.Helper()
	var build struct{ BuildID string }
	fatal.If(t, json.Unmarshal([]byte(g.as(g.key, "POST /v3/templates", `{"name": "built", "cpuCount": 1, "memoryMB": 192}`)[4:]), &build))
	path, status := "/templates/built/builds/"+build.BuildID, ""
	assertContains(t, g.as(g.key, "POST /v2"+path, `{"fromTemplate": "`+parent+`", "steps": [{"type": "RUN", "args": ["cat /home/*/note >/built", "root"]}]}`), "202 ")
	eventually(t, "the build has ended", func() bool {
		status = g.as(g.key, "GET "+path+"/status", "")
		return !strings.Contains(status, `"status":"building"`)
	})
	assertContains(t, status, `"status":"ready"`)
	return `{"templateID": "built"}`
}

func signedRead(path, token string) string {
	sum := sha256.Sum256([]byte(path + ":read::" + token))
	return "GET /files?" + url.Values{"path": {path}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}.Encode()
}

func TestGatewayTenants(t *testing.T) {
	t.Parallel()
	n, status, server := newNode(t), testserver.FreeAddress(t), newGreeter(t)
	flags := []string{sharing(t, "{ref: '"+busybox.ref(t)+"', pool: 1}"), "--private-ports", "--status-address", status, "--store", "file://" + t.TempDir()}
	g := n.gateway(append(flags, "--allow", server.entry)...)
	otherKey, removedKey := g.addKey("other", "--max-sandboxes", "1"), g.addKey("removed")
	mine, others, removed := g.create(g.key), g.create(otherKey), g.create(removedKey)
	assertContains(t, g.inside(mine, "POST /files?path=note", "private"), "200 ")
	snapshot := g.made(g.key, "POST /sandboxes/"+mine.SandboxID+"/snapshots", `{"name": "saved"}`).SnapshotID
	n.ok("sbxgate", "key", "rm", "REMOVED")

	const unknown = "aaaaaaaaaaaaaaaaaaaaaaaaaa"
	// alike fails unless asking for what exists is answered as asking for what does not.
	alike := func(status, id string, ask func(id string) string) {
		t.Helper()
		if got, want := strings.ReplaceAll(ask(id), id, unknown), ask(unknown); got != want || !strings.HasPrefix(got, status+" ") {
			t.Errorf("got %s, want %s as in %s", got, status, want)
		}
	}
	const anyBody = `{"timeout": 60, "path": "note", "process": {"pid": 1}}`
	for _, route := range []string{
		"GET /sandboxes/%s", "DELETE /sandboxes/%s", "POST /sandboxes/%s/connect", "POST /v2/sandboxes/%s/connect", "POST /sandboxes/%s/resume",
		"POST /sandboxes/%s/timeout", "POST /sandboxes/%s/refreshes", "POST /sandboxes/%s/pause", "POST /sandboxes/%s/fork",
		"PUT /sandboxes/%s/network", "GET /sandboxes/%s/metrics", "POST /sandboxes/%s/snapshots",
	} {
		for key, status := range map[string]string{"": "401", removedKey: "401", otherKey: "404"} {
			alike(status, mine.SandboxID, func(id string) string { return g.as(key, fmt.Sprintf(route, id), anyBody) })
		}
	}
	for _, route := range []string{"GET /sandboxes", "GET /v2/sandboxes", "GET /snapshots", "GET /sandboxes/metrics?sandbox_ids=" + mine.SandboxID} {
		assertContains(t, g.as("", route, "")+g.as(removedKey, route, ""), "401 {", "}401 {")
		if got := g.as(otherKey, route, ""); !strings.HasPrefix(got, "200 ") || strings.Contains(got, mine.SandboxID) || strings.Contains(got, snapshot) {
			t.Errorf("%s: another tenant got %s", route, got)
		}
	}
	for _, name := range []string{snapshot, "saved", "sbxgate-" + snapshot, busybox.ref(t), "../../x"} {
		for key, status := range map[string]string{"": "401", removedKey: "401", otherKey: "404"} {
			alike(status, name, func(name string) string { return g.as(key, "POST /sandboxes", `{"templateID": "`+name+`"}`) })
			alike(status, name, func(name string) string { return g.as(key, "DELETE /templates/"+url.PathEscape(name), "") })
		}
	}
	routes := []string{"GET /health", "GET /files?path=note", "POST /files?path=note"}
	for method := range strings.FieldsSeq("Start Connect List Update StreamInput SendInput SendSignal CloseStdin") {
		routes = append(routes, "POST /process.Process/"+method)
	}
	for method := range strings.FieldsSeq("Stat MakeDir Move ListDir Remove WatchDir CreateWatcher GetWatcherEvents RemoveWatcher") {
		routes = append(routes, "POST /filesystem.Filesystem/"+method)
	}
	strangers := []remoteSandbox{
		removed, {SandboxID: mine.SandboxID},
		{SandboxID: mine.SandboxID, EnvdAccessToken: others.EnvdAccessToken, TrafficAccessToken: others.TrafficAccessToken},
		{SandboxID: mine.SandboxID[:25], EnvdAccessToken: mine.EnvdAccessToken, TrafficAccessToken: mine.TrafficAccessToken},
	}
	port := func(s remoteSandbox) string {
		return g.ask("GET /", "", "E2b-Sandbox-Id", s.SandboxID, "E2b-Sandbox-Port", "8080", "E2b-Traffic-Access-Token", s.TrafficAccessToken)
	}
	for _, s := range strangers {
		for _, route := range routes {
			alike("502", s.SandboxID, func(id string) string {
				return g.inside(remoteSandbox{SandboxID: id, EnvdAccessToken: s.EnvdAccessToken}, route, anyBody)
			})
		}
		alike("403", s.SandboxID, func(id string) string {
			return port(remoteSandbox{SandboxID: id, TrafficAccessToken: s.TrafficAccessToken})
		})
	}
	alike("401", removed.EnvdAccessToken, func(token string) string { return g.ask(signedRead("/etc/passwd", token), "") })
	assertContains(t, g.ask(signedRead("note", others.EnvdAccessToken), ""), "404 ")
	assertEqual(t, "a port with its token", port(mine), "200 served\n")

	assertContains(t, g.as(otherKey, "POST /sandboxes", `{"templateID": "busybox"}`), `429 {"code":429`, "its limit is 1")
	n.ok("sbxgate", "key", "set", "other", "--max-sandboxes", "9", "--max-memory", "400MiB", "--max-stored", "1KiB")
	assertContains(t, g.as(otherKey, "POST /sandboxes/"+others.SandboxID+"/fork", `{"count": 2}`), "429 ", "limit of 400 MiB")
	// The SDKs' test of a pause without memory does not run in the lab.
	assertContains(t, g.as(otherKey, "POST /sandboxes/"+others.SandboxID+"/pause", fmt.Sprintf(`{"memory": %t}`, !inLab)), "204 ")
	assertContains(t, g.as(otherKey, "POST /sandboxes/"+others.SandboxID+"/snapshots", ""), "429 ", "its limit is 1 KiB")
	for body, want := range map[string]string{
		`{"timeout": -1}`: "400", `{"timeout": 1e99}`: "400", `[`: "400", `{"envVars": {"A=B": ""}}`: "400", strings.Repeat(" ", 1<<20+1): "413",
		`{"templateID": "busybox", "network": {"denyOut": ["example.test"]}}`:                                      "400",
		`{"templateID": "busybox", "network": {"rules": {"a.test": [{"transform": {"headers": {"A": "\r\n"}}}]}}}`: "400",
		`{"templateID": "busybox", "memoryMB": 4096}`:                                                              "501",
		`{"volumeMounts": [{}]}`: "501",
	} {
		assertContains(t, g.as(g.key, "POST /sandboxes", body), want+` {"code":`+want)
	}
	assertContains(t, g.inside(mine, "POST /filesystem.Filesystem/Stat", strings.Repeat(" ", 4<<20+1)), "429 ", "resource_exhausted")

	eventually(t, "the removed key's sandbox has ended", func() bool { return n.id("ps", "-aq", "--filter", "label=sbxgate.tenant=removed") == "" })
	assertContains(t, (&gateway{n: n, url: "http://" + status}).ask("GET /metrics", ""),
		`sbxgate_sandboxes{state="paused",tenant="other"} 1`, `sbxgate_requests_total{route="POST /v2/sandboxes",status="201",tenant="test"} 1`)
	n.fails("another gateway serves", "sbxgate", "serve", "--listen", "127.0.0.1:0")

	// The next gateway has a lower ceiling.
	g.stop(syscall.SIGKILL)
	g.start(flags...)
	assertEqual(t, "a file after a restart", g.ask(signedRead("note", mine.EnvdAccessToken), ""), "200 private")
	assertContains(t, g.as(otherKey, "POST /sandboxes/"+others.SandboxID+"/connect", ""), "201 ", others.EnvdAccessToken)
	eventually(t, "the resumed sandbox serves", func() bool { return port(others) == "200 served\n" })
	assertEqual(t, "a snapshot after a restart", g.inside(g.made(g.key, "POST /sandboxes", `{"templateID": "saved"}`), "GET /files?path=note", ""), "200 private")
	if !inLab {
		assertEqual(t, "a build in the store", g.inside(g.made(g.key, "POST /sandboxes", g.build("saved")), "GET /files?path=/built", ""), "200 private")
		assertContains(t, g.as(g.key, "DELETE /templates/built", ""), "204 ")
	}
	assertContains(t, g.as(g.key, "DELETE /templates/saved", ""), "204 ")
	for _, info := range must1(cache.Open(n.dirs, config.Config{}).List())(t) {
		if strings.HasPrefix(info.Name, "sbxgate") && (len(info.Refs) > 0 || !info.InUse) {
			t.Errorf("the cache keeps a deleted template: %+v", info)
		}
	}
	for _, info := range must1(n.host().Sandboxes())(t) {
		assertEqual(t, "entries of an allowlist", len(info.Allow), 0)
	}

	audit := string(must1(os.ReadFile(g.auditLog()))(t))
	assertContains(t, audit, `"tenant":"other"`, `"route":"DELETE /templates/{template}","status":204`)
	for _, secret := range []string{g.key, mine.SandboxID, mine.EnvdAccessToken, mine.TrafficAccessToken, "v1_"} {
		if strings.Contains(audit, secret) {
			t.Errorf("the audit log has %s", secret)
		}
	}
}
