package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// oomScore says how readily the kernel kills a process, from -1000 to 1000.
func oomScore(t *testing.T, pid int) int {
	return must1(strconv.Atoi(strings.TrimSpace(readFile(t, fmt.Sprintf("/proc/%d/oom_score_adj", pid)))))(t)
}

func assertRanked(t *testing.T, running host.SandboxInfo) {
	t.Helper()
	assertEqual(t, "a guest's score", oomScore(t, running.VMMPID), (max(0, oomScore(t, running.PID))+1000)/2)
}

func TestANodeKnowsItsRoom(t *testing.T) {
	t.Parallel()
	n, ref, ctx := newNode(t), busybox.ref(t), t.Context()
	fatal.If(t, os.WriteFile(n.dirs.ConfigFile(), []byte("limits: {sandboxes: 2}\n"), 0o600))
	d := n.serve(ref, 2)
	assertEqual(t, "room", must1(d.Room(ctx))(t).Sandboxes, host.Resource{Limit: 2, Waiting: 2, Free: 2})
	for _, warm := range d.warm() {
		eventually(t, "a waiting guest is the first to be killed", func() bool { return oomScore(t, warm.VMMPID) == 1000 })
	}

	var racing sync.WaitGroup
	results := make([]result, 30)
	for i := range results {
		racing.Go(func() { results[i] = n.try("sbxpull", "start", "--no-daemon", ref) })
	}
	racing.Wait()
	var ids []string
	for _, r := range results {
		if r.code == 0 {
			ids = append(ids, strings.TrimSpace(r.stdout))
			continue
		}
		assertEqual(t, "status", r.code, cli.ExitTemporary)
		assertContains(t, r.stderr, "no room (sandboxes)", "try again", "limits.sandboxes")
	}
	if len(ids) != 2 {
		t.Fatalf("of 30 starts, these got in: %q", ids)
	}
	assertEqual(t, "sandboxes, with failed ones", len(must1(d.Sandboxes(ctx))(t)), 2)
	running := must1(n.host().Sandbox(ids[1]))(t).Info()
	assertRanked(t, running)

	refused := func(args ...string) {
		t.Helper()
		assertEqual(t, "status of "+args[0], n.fails("no room", "sbxpull", args...).code, cli.ExitTemporary)
	}
	refused("run", ref, "--", "true")
	refused("fork", ids[0])
	_, err := d.Claim(ctx, ref, host.StartOptions{})
	assertIs(t, err, host.ErrNoRoom)
	assertContains(t, d.get("/metrics"), `sbx_room_used{resource="sandboxes"} 2`, `sbx_room_free{resource="sandboxes"} 0`,
		`sbx_room_used{resource="cpus"} 2`, `sbx_room_limit{resource="memory"} `, `sbx_claim_refusals_total{template="`+ref+`"} 1`)

	status := testserver.FreeAddress(t)
	g := n.gateway(sharing(t, ref), "--status-address", status)
	assertContains(t, g.as(g.key, "POST /v2/sandboxes", `{"templateID": "busybox"}`), "429 ", "no room for another sandbox (sandboxes)")
	figures := &gateway{n: n, url: "http://" + status}
	assertContains(t, figures.ask("GET /metrics", "")+figures.ask("GET /room", ""), `sbxgate_room_used{resource="sandboxes"} 2`, `"sandboxes":{"limit":2,"used":2,`)
	g.stop(syscall.SIGTERM)

	// A paused sandbox takes no room, and needs it again to resume.
	n.ok("sbxpull", "pause", ids[0])
	strict := must1(host.Open(host.Options{Home: n.home, Limits: host.Limits{CPUs: 1}}))(t)
	_, err = strict.Resume(ctx, ids[0], host.StartOptions{})
	assertIs(t, err, host.ErrNoRoom)
	eventually(t, "the pool has taken the vacant room", func() bool { return d.pool().Idle == 1 })
	claimed := d.claim(ref, host.StartOptions{}).Info()
	refused("resume", ids[0])
	eventually(t, "a claimed guest ranks and counts as one in use", func() bool {
		return oomScore(t, claimed.VMMPID) == oomScore(t, running.VMMPID) && must1(d.Room(ctx))(t).Sandboxes.Used == 2
	})
	fatal.If(t, syscall.Kill(claimed.PID, syscall.SIGKILL))
	eventually(t, "a killed supervisor's room is free", func() bool { return must1(strict.Room())(t).Sandboxes.Free == 1 })
	n.ok("sbxpull", "resume", ids[0])
	assertEqual(t, "a command", n.sh(ids[0], "echo on"), "on")
}
