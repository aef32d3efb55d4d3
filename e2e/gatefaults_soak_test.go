//go:build soak

package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"
)

// TestSoakGatewayKilledMidCall kills the gateway while it pauses, resumes, forks,
// snapshots or creates. The next gateway must serve the sandbox, with all that was written.
func TestSoakGatewayKilledMidCall(t *testing.T) {
	n, random := newNode(t), rand.New(rand.NewPCG(1, 1))
	share := sharing(t, busybox.ref(t))
	g := n.gateway(share)
	s := g.create(g.key)
	at := "POST /sandboxes/" + s.SandboxID
	calls := []struct{ before, route, body string }{
		{route: at + "/pause"},
		{before: at + "/pause", route: at + "/connect"},
		{route: at + "/fork", body: `{"count": 2}`},
		{route: at + "/snapshots", body: `{"name": "saved"}`},
		{route: "POST /v2/sandboxes", body: `{"templateID": "busybox", "timeout": 3600}`},
	}
	cut := map[string]int{}
	for i := range soakCount(200) {
		// In memory, so that only the very same guest has it.
		const note = "/files?path=/dev/shm/note"
		assertContains(t, g.ask("POST "+note, fmt.Sprint(i), "E2b-Sandbox-Id", s.SandboxID, "X-Access-Token", s.EnvdAccessToken,
			"Content-Type", "application/octet-stream"), "200 ")
		call := calls[i%len(calls)]
		if call.before != "" {
			assertContains(t, g.as(g.key, call.before, ""), "204 ")
		}
		request := must1(http.NewRequest(http.MethodPost, g.url+strings.TrimPrefix(call.route, "POST "), strings.NewReader(call.body)))(t)
		request.Header.Set("X-API-Key", g.key)
		victim := g.cmd.Process
		time.AfterFunc(time.Duration(random.Int64N(int64(time.Millisecond)<<random.IntN(10))), func() { _ = victim.Kill() })
		if reply, err := http.DefaultClient.Do(request); err == nil {
			reply.Body.Close()
		} else {
			cut[call.route[strings.LastIndexByte(call.route, '/'):]]++
		}
		g.stop(syscall.SIGKILL)
		g.start(share)

		// A pause that was under way goes on, and may end after the first try.
		eventually(t, fmt.Sprintf("the sandbox answers after kill %d, in %s", i, call.route), func() bool {
			g.as(g.key, at+"/connect", `{"timeout": 3600}`)
			return g.inside(s, "GET "+note, "") == fmt.Sprint("200 ", i)
		})
		for _, other := range g.list() {
			if other.SandboxID != s.SandboxID {
				assertContains(t, g.as(g.key, "DELETE /sandboxes/"+other.SandboxID, ""), "204 ")
			}
		}
	}
	if t.Logf("calls cut short: %v", cut); len(cut) == 0 {
		t.Error("no kill fell within a call")
	}
	assertContains(t, g.as(g.key, "DELETE /sandboxes/"+s.SandboxID, ""), "204 ")
	g.stop(syscall.SIGTERM)
	g.start(share) // it stops any sandbox that became ready after its gateway had died
	g.stop(syscall.SIGTERM)
	n.assertNoSandboxes()
}
