package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// Guests here aim only at servers of these tests on the host's loopback, and look
// up no name that the host would pass to a DNS server. Package egress tests the
// rest of the policy where there is no network to reach.

// loopbackServer counts the connections that reach it.
type loopbackServer struct {
	entry, url  string // for --allow, and for the guest
	connections atomic.Int32
}

func newLoopbackServer(t *testing.T, scheme string, handler http.Handler) *loopbackServer {
	server, s := httptest.NewUnstartedServer(handler), &loopbackServer{}
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			s.connections.Add(1)
		}
	}
	if scheme == "https" {
		server.StartTLS()
	} else {
		server.Start()
	}
	t.Cleanup(server.Close)
	s.entry = hostEntry(server.Listener.Addr().String())
	s.url = scheme + "://" + s.entry
	return s
}

func hostEntry(address string) string {
	return "host.sbx.internal" + address[strings.LastIndexByte(address, ':'):]
}

func newGreeter(t *testing.T) *loopbackServer {
	return newLoopbackServer(t, "http", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }))
}

func TestNetworkPolicy(t *testing.T) {
	n := newNode(t)
	allowed, other := newGreeter(t), newGreeter(t)
	// The warm-up leaves the guest with neighbour entries from another network stack.
	n.build(writeTree(t, map[string]string{"template.yaml": `
name: net
from: ` + busyboxImage(t) + `
cpus: 1
memory: 192MiB
disk: 64MiB
network: [` + allowed.entry + `]
start: [httpd, -f, -p, "8080", -h, /srv]
ready: {tcp: 8080}
warmup: wget -qO /tmp/built ` + allowed.url + ` && ! wget -q ` + other.url + `
`}), "-t", "net:latest")
	audit := filepath.Join(t.TempDir(), "audit.jsonl")
	closed := n.start("net", "-p", "0:8080", "--audit-log", audit)
	open := n.start("net", "--allow", allowed.entry, "--audit-log", audit)
	refused := func(id, url string) {
		t.Helper()
		n.fails("refused", "sbxpull", "exec", "-u", "root", id, "--", "wget", "-qO-", url)
	}

	t.Run("the first request after a restore needs no retry", func(t *testing.T) {
		const resent = `awk '/^Tcp:/ && ++n == 2 { print $13 }' /proc/net/snmp`
		got := n.in(t).sh(open.ID, "before=$("+resent+"); cat /tmp/built; wget -qO- "+allowed.url+"; echo $(( $("+resent+") - before ))")
		assertEqual(t, "replies, and segments sent again", got, "hellohello0")
	})

	before := allowed.connections.Load()
	refused(closed.ID, allowed.url) // what the recipe allowed its build is not granted
	refused(open.ID, other.url)
	refused(open.ID, "http://"+hostEntry(closed.Ports[0].Address))
	assertEqual(t, "connections from the sandbox with no network", allowed.connections.Load(), before)
	assertEqual(t, "connections to the other server", other.connections.Load(), 0)
	n.sh(closed.ID, "echo private > /srv/index.html", "-u", "root")
	assertEqual(t, "the address that clones share leads to", n.sh(open.ID, "wget -qO- http://192.0.2.2:8080"), "served")

	assertContains(t, n.sh(open.ID, "nslookup -type=a host.sbx.internal"), "192.0.2.254")
	assertContains(t, n.sh(closed.ID, "! nslookup -type=a host.sbx.internal 2>&1"), "REFUSED")

	line := func(id, decision string, s *loopbackServer) string {
		return fmt.Sprintf(`"sandbox":%q,"decision":%q,"protocol":"tcp","name":"host.sbx.internal","address":"192.0.2.254","port":%s,`,
			id, decision, strings.TrimPrefix(s.entry, "host.sbx.internal:"))
	}
	assertContains(t, string(must1(os.ReadFile(audit))(t)), line(open.ID, "allow", allowed), line(open.ID, "deny", other),
		line(closed.ID, "deny", allowed), `"decision":"deny","protocol":"dns"`)
}

func TestCurlAndGitThroughTheAllowlist(t *testing.T) {
	n, ref := newNode(t), terminalTemplate.ref(t)
	git, err := exec.LookPath("git")
	if err != nil {
		t.Skip("the host has no git to serve a repository")
	}
	repos := writeTree(t, map[string]string{"repo/README": "cloned\n"})
	setUp := exec.Command("sh", "-ec", "git init -q; git add .; git -c user.name=t -c user.email=t@example.com -c commit.gpgsign=false commit -qm first")
	setUp.Dir = filepath.Join(repos, "repo")
	fatal.If(t, setUp.Run())
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + repos, "GIT_HTTP_EXPORT_ALL=1"}}
	open, closed := newLoopbackServer(t, "http", backend), newLoopbackServer(t, "http", backend)
	mirror := newLoopbackServer(t, "https", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	}))
	id := n.start(ref, "--allow", open.entry, "--allow", mirror.entry).ID

	assertEqual(t, "git", n.sh(id, "cd /tmp; git clone -q "+open.url+"/repo; cat repo/README"), "cloned")
	n.sh(id, "cd /tmp; head -c 4M /dev/urandom > sent; curl -fsSk --data-binary @sent "+mirror.url+" | cmp - sent")
	n.fails("Failed to connect", "sbxpull", "exec", "-u", "root", id, "--", "git", "clone", closed.url+"/repo", "/tmp/other")
	assertEqual(t, "curl's status", n.try("sbxpull", "exec", "-u", "root", id, "--", "curl", closed.url).code, 7)
	assertEqual(t, "connections to the server that is not allowed", closed.connections.Load(), 0)
}
