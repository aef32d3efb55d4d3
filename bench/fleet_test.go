package bench

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fleettest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// fleetDoor starts a gateway, and a node in each of homes, that share a template with a pool of one.
func fleetDoor(b *testing.B, name string, homes ...string) (*fleettest.Fleet, *door, []*fleettest.Process) {
	ref := "s3://" + testserver.Bucket + "/" + name + ":latest"
	run(b, tool(benchHome, "sbxbuild", "push", shipped(b, name), ref))
	f := fleettest.Start(b, binDir, "s3://"+testserver.Bucket+"/fleet")
	d := &door{b: b, header: http.Header{"X-Api-Key": {f.AddKey("bench")}}}
	var nodes []*fleettest.Process
	for i, home := range homes {
		b.Cleanup(func() {
			for id := range strings.FieldsSeq(run(b, tool(home, "sbxpull", "ps", "-aq"))) {
				_ = tool(home, "sbxpull", "stop", id).Run() // one that waited ends with its node
			}
		})
		nodes = append(nodes, f.Node(fmt.Sprint("node", i), home))
	}
	d.url, d.status = "http://"+f.Gateway().Address, nodes[0].Status
	f.Share(name, ref, 1, len(homes))
	return f, d, nodes
}

func BenchmarkFleetCreate(b *testing.B) {
	testserver.S3(b)
	ref := shipped(b, "base")
	alone := openDoor(b, ref)
	f, front, _ := fleetDoor(b, "base", b.TempDir())
	creating := func(d *door) func() time.Duration {
		return func() time.Duration {
			for alone.metric(`sbxgate_pool_idle{template="`+ref+`"}`)+front.metric(`sbxgate_pool_idle{template="base"}`) < 2 {
				time.Sleep(20 * time.Millisecond)
			}
			var kill func()
			defer func() { kill() }()
			return timed(func() { _, kill = d.create("base") })
		}
	}
	const rounds = 41
	before := f.Requests()
	times, calls := medians(rounds, creating(front), creating(alone)), 0
	for call, count := range f.Requests() {
		// Nodes publish by the clock, and the controller follows them.
		if !strings.HasSuffix(call, " sandboxnodes") && !strings.HasSuffix(call, " sandboxtemplates") {
			calls += count - before[call]
		}
	}
	if hits := front.metric(`sbxgate_pool_hits_total{template="base"}`); hits != rounds {
		b.Fatalf("only %v sandboxes came from the node's pool", hits)
	}
	add(b, row{
		what: "Create from a pool, through a gateway and a node", ours: formatTime(times[0]), peer: "a gateway on its own: " + formatTime(times[1]),
		target: verdict("5 ms more", times[0]-times[1] <= 5*time.Millisecond),
	})
	bound(b, fmt.Sprintf("Calls to the API server for those %d", rounds), fmt.Sprint(calls), "0", calls == 0)
}

func BenchmarkFleetDrain(b *testing.B) {
	const sandboxes = 10
	link := testserver.Proxy(b, testserver.S3(b).URL)
	b.Setenv("AWS_ENDPOINT_URL", link.URL)
	home := b.TempDir()
	f, front, nodes := fleetDoor(b, "terminal", home)
	var peer int64
	for range sandboxes {
		inside, _ := front.create("terminal")
		id := run(b, tool(home, "sbxpull", "ps", "-q", "--filter", "state=running"))
		run(b, tool(home, "sbxpull", "exec", "-u", "root", id, "--", "sh", "-ec", readAndWrite))
		// A drain begins with the same pause, after which the peer could not be measured.
		front.send("POST", front.url+"/sandboxes/"+inside.header.Get("E2b-Sandbox-Id")+"/pause", "", nil, io.Discard)
		peer += zstdOfChanges(b, filepath.Join(home, "data", "paused", id))
	}
	f.Node("other", b.TempDir())
	f.Share("terminal", "s3://"+testserver.Bucket+"/terminal:latest", 0, 2)
	link.Traffic()
	took := timed(nodes[0].Stop)
	moved := link.Traffic()
	if left := run(b, tool(home, "sbxpull", "ps", "-aq")); left != "" {
		b.Fatalf("the drain has left %s:\n%s", left, nodes[0].Log())
	}
	compareSizes(b, "Bytes moved to drain a node of 10 sandboxes, each of which read 200 MiB of its image and wrote 20 MiB",
		moved.BytesUp+moved.BytesDown, "`zstd -3` of their changed pages and blocks", peer, 1.0/3)
	figure(b, "The time of that drain", formatTime(took))
}
