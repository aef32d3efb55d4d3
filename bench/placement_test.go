package bench

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/fleettest"
)

// simulated is a real API server and gateway, and nodes that run no guests.
type simulated struct {
	*fleettest.Fleet
	nodes   int
	gateway *fleettest.Process
	// doors has one for each tenant.
	doors []*door
}

func simulate(b *testing.B, program string, nodes int) *simulated {
	s := &simulated{Fleet: fleettest.Start(b, binDir, "file://"+b.TempDir()), nodes: nodes}
	for i := range 10 {
		key := s.AddKey(fmt.Sprint("tenant", i), "--max-sandboxes=1000000", "--max-memory=1000TiB", "--max-rate=1000000")
		s.doors = append(s.doors, &door{b: b, header: http.Header{"X-Api-Key": {key}}})
	}
	cmd := exec.Command(program, s.Kubeconfig(clustertest.Node), s.Secrets(clustertest.Node), fmt.Sprint(nodes))
	cmd.Env, cmd.Stderr, cmd.SysProcAttr = append(os.Environ(), "SBX_HOME="+benchHome), os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	news, err := cmd.StdoutPipe()
	fatal.If(b, err)
	fatal.If(b, cmd.Start())
	b.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	_, err = bufio.NewReader(news).ReadString('\n')
	fatal.If(b, err)
	s.gateway = s.Gateway()
	for _, d := range s.doors {
		d.url, d.status = "http://"+s.gateway.Address, s.gateway.Status
	}
	return s
}

// writesOf counts the API server's writes during do.
func (s *simulated) writesOf(do func()) (writes int, took time.Duration) {
	before := s.Requests()
	took = timed(do)
	for call, count := range s.Requests() {
		if !strings.HasPrefix(call, "GET ") && !strings.HasPrefix(call, "LIST ") {
			writes += count - before[call]
		}
	}
	return writes, took
}

func (s *simulated) claim(tenant int) {
	d := s.doors[tenant%len(s.doors)]
	d.send("POST", d.url+"/v2/sandboxes", "application/json", strings.NewReader(`{"templateID": "base"}`), io.Discard)
}

// fill starts a hundred sandboxes for each node.
func (s *simulated) fill() {
	const callers = 2 // as many as http.DefaultClient keeps connections for
	var claiming sync.WaitGroup
	for range callers {
		claiming.Go(func() {
			for i := range 100 * s.nodes / callers {
				s.claim(i)
			}
		})
	}
	claiming.Wait()
}

func (s *simulated) peakMemory(b *testing.B) (kib int64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.gateway.PID()))
	fatal.If(b, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &kib)
	fatal.If(b, err)
	return kib * units.KiB
}

// BenchmarkFleetPlacement keeps both fleets running, so that their claims can be timed in turn.
func BenchmarkFleetPlacement(b *testing.B) {
	program, ref := filepath.Join(b.TempDir(), "simnodes"), "file://"+b.TempDir()+"/base:latest"
	run(b, exec.Command("go", "build", "-o", program, "../internal/test/simnodes"))
	run(b, tool(benchHome, "sbxbuild", "push", shipped(b, "terminal"), ref))
	var claims []func() time.Duration
	var s *simulated
	for _, nodes := range []int{100, 1000} {
		s = simulate(b, program, nodes)
		writes, took := s.writesOf(func() { s.Share("base", ref, 4, nodes) })
		figure(b, fmt.Sprintf("A rollout over %d simulated nodes", nodes), fmt.Sprintf("%d writes to the API server in %s", writes, formatTime(took)))
		writes, took = s.writesOf(s.fill)
		// A node writes once in 10 s at most. The two more allow for the ends of the run.
		most := nodes * (int(took/(10*time.Second)) + 2)
		bound(b, fmt.Sprintf("Writes to the API server while %d nodes take %d sandboxes", nodes, 100*nodes),
			fmt.Sprintf("%d in %s", writes, formatTime(took)), fmt.Sprintf("%d, one in 10 s for each node", most), writes <= most)
		fleet, turn := s, 0
		claims = append(claims, func() time.Duration { turn++; return timed(func() { fleet.claim(turn) }) })
	}
	times := medians(5001, claims...)
	compare(b, "A claim among 1,000 simulated nodes and 100,000 sandboxes", times[1].Round(time.Microsecond).String(),
		"100 nodes and 10,000: "+times[0].Round(time.Microsecond).String(), float64(times[1])/float64(times[0]), 1.5)
	peak := s.peakMemory(b)
	bound(b, "That gateway's peak memory (RSS)", units.FormatSize(peak), "500 MiB", peak <= 500*units.MiB)
	record, err := s.Call(http.MethodGet, clustertest.Ours+"sandboxnodes/node0", "")
	fatal.If(b, err)
	figure(b, "The record of a node with one template and ten tenants", units.FormatSize(int64(len(record))))
}
