//go:build soak

package e2e

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// soakCount is full, or the share of it that $SBX_SOAK_PERCENT asks for.
func soakCount(full int) int {
	if percent, err := strconv.Atoi(os.Getenv("SBX_SOAK_PERCENT")); err == nil {
		return max(1, full*percent/100)
	}
	return full
}

// footprint is what a server at rest holds.
type footprint struct{ children, descriptors, mounts, files int }

func (n *node) footprint(pid int) (f footprint) {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats { // with any that were not reaped
		stat, _ := os.ReadFile(path)
		if fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(fields) > 1 && fields[1] == fmt.Sprint(pid) {
			f.children++
		}
	}
	f.descriptors = len(must1(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)))(n.t))
	f.mounts = strings.Count(string(must1(os.ReadFile("/proc/self/mountinfo"))(n.t)), n.home)
	_ = filepath.WalkDir(n.home, func(string, fs.DirEntry, error) error { f.files++; return nil })
	return f
}

// atRest returns the footprint once it has stopped changing, and the process's own memory.
func (n *node) atRest(pid int) (f footprint, memory int64) {
	eventually(n.t, "the server is at rest", func() bool {
		time.Sleep(5 * time.Second)
		last := f
		f = n.footprint(pid)
		return f == last
	})
	_, rest, _ := strings.Cut(string(must1(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))(n.t)), "RssAnon:")
	must1(fmt.Sscan(rest, &memory))(n.t)
	return f, memory << 10
}

// identities fails the test if two clones have any of these files alike.
type identities map[string]bool

func (seen identities) add(t *testing.T, read func(path string) string) {
	for _, path := range []string{"/etc/hostname", "/etc/machine-id", "/proc/sys/kernel/random/uuid"} {
		value := read(path)
		if seen[value] {
			t.Fatalf("two clones have %q in %s", value, path)
		}
		seen[value] = true
	}
}

// endure runs 5,000 cycles against the server that has this pid. A cycle forks its
// sandbox if i%20 is 0, and pauses and resumes it if that is 10.
func (n *node) endure(pid int, cycle func(i int), hangUp func()) {
	const warmUp, slack = 40, 8 * units.MiB
	for i := range warmUp {
		cycle(i)
	}
	hangUp()
	before, memoryBefore := n.atRest(pid)
	for i := range soakCount(5000) {
		if cycle(i); n.t.Failed() {
			n.t.FailNow()
		}
	}
	hangUp()
	after, memory := n.atRest(pid)
	assertEqual(n.t, "footprint", after, before)
	n.t.Logf("%d claims; %+v; memory %s, then %s", soakCount(5000), after, units.FormatSize(memoryBefore), units.FormatSize(memory))
	if memory > memoryBefore+slack {
		n.t.Error("the server's memory has grown")
	}
}

func TestSoakClaimsFromTheDaemon(t *testing.T) {
	n, ref, ctx := newNode(t), busybox.ref(t), t.Context()
	d, server, seen := n.serve(ref, 2, "--interval", "1h"), newGreeter(t), identities{}
	identify := func(s *client.Sandbox) {
		seen.add(t, func(path string) string { return string(must1(s.ReadFile(ctx, path, 100))(t)) })
	}
	n.endure(d.cmd.Process.Pid, func(i int) {
		secrets := []host.Secret{{ID: "job", Value: fmt.Append(nil, "secret-of-job-", i)}}
		s := d.claim(ref, host.StartOptions{Allow: []string{server.entry}, Ports: []host.Port{{Guest: 8080}}, Secrets: secrets})
		switch identify(s); i % 20 {
		case 0:
			fork := must1(s.Fork(ctx, 1, host.StartOptions{}))(t)[0]
			identify(fork)
			fatal.If(t, fork.Stop(ctx))
		case 10:
			must1(s.Pause(ctx, host.SnapshotOptions{}))(t)
			s = must1(d.Resume(ctx, s.ID(), host.StartOptions{Secrets: secrets}))(t)
		}
		if i%10 == 0 {
			assertEqual(t, "output", shell(t, s, "cat /run/secrets/job; wget -qO- "+server.url), string(secrets[0].Value)+"hello")
		}
		fatal.If(t, s.Stop(ctx))
	}, func() { d.waitFull(); d.Close() })
	assertEqual(t, "failures", d.pool().Failures, 0)
}

func (g *gateway) list() (all []remoteSandbox) {
	fatal.If(g.n.t, json.Unmarshal([]byte(strings.TrimPrefix(g.as(g.key, "GET /v2/sandboxes", ""), "200 ")), &all))
	return all
}

func TestSoakClaimsFromTheGateway(t *testing.T) {
	n, seen := newNode(t), identities{}
	g := n.gateway(sharing(t, fmt.Sprintf("{ref: %q, pool: 2}", busybox.ref(t))))
	end := func(s remoteSandbox) {
		seen.add(t, func(path string) string { return g.inside(s, "GET /files?path="+path, "") })
		assertContains(t, g.as(g.key, "DELETE /sandboxes/"+s.SandboxID, ""), "204 ")
	}
	n.endure(g.cmd.Process.Pid, func(i int) {
		s := g.create(g.key)
		switch at := "POST /sandboxes/" + s.SandboxID; i % 20 {
		case 0:
			assertContains(t, g.as(g.key, at+"/fork", `{"count": 1}`), "201 ")
			for _, fork := range g.list() {
				if fork.SandboxID != s.SandboxID {
					fatal.If(t, json.Unmarshal([]byte(g.as(g.key, "POST /sandboxes/"+fork.SandboxID+"/connect", "")[4:]), &fork))
					end(fork)
				}
			}
		case 10:
			assertContains(t, g.as(g.key, at+"/pause", "")+g.as(g.key, at+"/connect", ""), "204 201 ")
		}
		end(s)
	}, http.DefaultClient.CloseIdleConnections)
}
