package bench

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// door is a running `sbxgate serve`, reached as an SDK reaches it.
type door struct {
	b           *testing.B
	url, status string
	header      http.Header
}

// openDoor runs a gateway in benchHome, with a pool of one, until the benchmark ends.
func openDoor(b *testing.B, ref string) *door {
	wanted, name := filepath.Join(b.TempDir(), "wanted.yaml"), fmt.Sprint("bench-", time.Now().UnixNano())
	fatal.If(b, os.WriteFile(wanted, fmt.Appendf(nil, "[{ref: %q, pool: 1}]", ref), 0o644))
	d := &door{b: b, status: testserver.FreeAddress(b), header: http.Header{}}
	d.header.Set("X-API-Key", run(b, tool(benchHome, "sbxgate", "key", "add", name)))
	cmd := tool(benchHome, "sbxgate", "serve", "--json", "-f", wanted, "--listen", "127.0.0.1:0", "--status-address", d.status)
	announcement, err := cmd.StdoutPipe()
	fatal.If(b, err)
	fatal.If(b, cmd.Start())
	b.Cleanup(func() {
		fatal.If(b, cmd.Process.Signal(syscall.SIGTERM))
		fatal.If(b, cmd.Wait())
		run(b, tool(benchHome, "sbxgate", "key", "rm", name))
	})
	var variables map[string]string
	fatal.If(b, json.NewDecoder(announcement).Decode(&variables))
	d.url = variables["E2B_API_URL"]
	return d
}

func (d *door) send(method, url, kind string, body io.Reader, answer io.Writer) {
	request, err := http.NewRequest(method, url, body)
	fatal.If(d.b, err)
	request.Header = d.header.Clone()
	request.Header.Set("Content-Type", kind)
	reply, err := http.DefaultClient.Do(request)
	fatal.If(d.b, err)
	defer reply.Body.Close()
	if _, err := io.Copy(answer, reply.Body); err != nil || reply.StatusCode >= 300 {
		d.b.Fatalf("%s %s: %s, %v", method, url, reply.Status, err)
	}
}

// create returns the way to a new sandbox, and how to end it.
func (d *door) create(template string) (inside *door, kill func()) {
	var answer bytes.Buffer
	var s struct{ SandboxID, EnvdAccessToken string }
	d.send("POST", d.url+"/v2/sandboxes", "application/json", strings.NewReader(`{"timeout": 7200, "templateID": "`+template+`"}`), &answer)
	fatal.If(d.b, json.Unmarshal(answer.Bytes(), &s))
	inside = &door{b: d.b, url: d.url, header: http.Header{"E2b-Sandbox-Id": {s.SandboxID}, "X-Access-Token": {s.EnvdAccessToken}}}
	return inside, func() { d.send("DELETE", d.url+"/sandboxes/"+s.SandboxID, "", nil, io.Discard) }
}

func (d *door) metric(name string) (value float64) {
	var all strings.Builder
	d.send("GET", "http://"+d.status+"/metrics", "", nil, &all)
	_, rest, _ := strings.Cut(all.String(), "\n"+name+" ")
	_, _ = fmt.Sscan(rest, &value) // one that is not there yet is zero
	return value
}

type noise struct{}

func (noise) Read(p []byte) (int, error) { return copy(p, noiseBlock), nil }

var noiseBlock = bytes.Repeat([]byte("sbxgate!"), 32<<10)

// BenchmarkGateway times the gateway beside the daemon's socket. Each has a pool of its own.
func BenchmarkGateway(b *testing.B) {
	ref, ctx := shipped(b, "base"), b.Context()
	daemon, gate := serve(b, ref, 1), openDoor(b, ref)
	pool := func(series string) float64 { return gate.metric(series + `{template="` + ref + `"}`) }
	settle := func() {
		for pool("sbxgate_pool_idle") < 1 {
			time.Sleep(20 * time.Millisecond)
		}
		awaitFull(b, daemon)
	}
	const rounds = 21
	times := medians(rounds, func() time.Duration {
		settle()
		var kill func()
		defer func() { kill() }()
		return timed(func() { _, kill = gate.create("base") })
	}, func() time.Duration {
		settle()
		began := time.Now()
		s, err := daemon.Claim(ctx, ref, host.StartOptions{})
		took := time.Since(began)
		fatal.If(b, err)
		fatal.If(b, s.Stop(ctx))
		return took
	})
	if hits := pool("sbxgate_pool_hits_total"); hits != rounds {
		b.Fatalf("only %v sandboxes came from the gateway's pool", hits)
	}
	add(b, row{
		what: "Create from a pool, through the gateway", ours: formatTime(times[0]), peer: "the daemon's socket: " + formatTime(times[1]),
		target: verdict("5 ms more", times[0]-times[1] <= 5*time.Millisecond),
	})

	inside, kill := gate.create("base")
	defer kill()
	direct, err := daemon.Claim(ctx, ref, host.StartOptions{})
	fatal.If(b, err)
	defer func() { fatal.If(b, direct.Stop(ctx)) }()
	settle()
	beside := func(what string, rounds int, target float64, ours, peer func()) {
		times := medians(rounds, func() time.Duration { return timed(ours) }, func() time.Duration { return timed(peer) })
		compareTimes(b, what+", through the gateway", times[0], "the daemon's socket", times[1], target)
	}
	const command = `{"process": {"cmd": "/bin/true"}, "stdin": false}`
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(command))), command...)
	beside("A trivial command", 101, 1.2, func() {
		var events strings.Builder
		if inside.send("POST", gate.url+"/process.Process/Start", "application/connect+json", bytes.NewReader(frame), &events); !strings.Contains(events.String(), "exit status 0") {
			b.Fatal(events.String())
		}
	}, func() {
		_, err := direct.Exec(ctx, host.Command{Argv: []string{"/bin/true"}})
		fatal.If(b, err)
	})
	const file = "/home/user/large"
	beside("1 GiB up", 3, 1.25, func() {
		inside.send("POST", gate.url+"/files?path="+file, "application/octet-stream", io.LimitReader(noise{}, units.GiB), io.Discard)
	}, func() {
		_, err := direct.WriteFrom(ctx, file, io.LimitReader(noise{}, units.GiB), host.WriteOptions{})
		fatal.If(b, err)
	})
	beside("1 GiB down", 3, 1.25, func() {
		inside.send("GET", gate.url+"/files?path="+file, "", nil, io.Discard)
	}, func() { fatal.If(b, direct.ReadTo(ctx, file, io.Discard, host.ReadOptions{})) })
	heap := int64(gate.metric("go_memstats_heap_sys_bytes")) // the most that it has had
	bound(b, "The gateway's heap in all of that", units.FormatSize(heap), "100 MiB", heap > 0 && heap <= 100*units.MiB)
}
