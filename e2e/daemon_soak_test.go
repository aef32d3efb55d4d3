//go:build soak

package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
)

// footprint is what a daemon at rest holds.
type footprint struct{ children, descriptors, mounts, files int }

func (d *nodeDaemon) footprint() (f footprint) {
	pid := d.cmd.Process.Pid
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats { // with any that were not reaped
		stat, _ := os.ReadFile(path)
		if fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(fields) > 1 && fields[1] == fmt.Sprint(pid) {
			f.children++
		}
	}
	f.descriptors = len(must1(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)))(d.n.t))
	f.mounts = strings.Count(string(must1(os.ReadFile("/proc/self/mountinfo"))(d.n.t)), d.n.home)
	_ = filepath.WalkDir(d.n.home, func(string, fs.DirEntry, error) error { f.files++; return nil })
	return f
}

// atRest returns the footprint once it has stopped changing.
func (d *nodeDaemon) atRest() (f footprint) {
	d.waitFull()
	eventually(d.n.t, "the daemon is at rest", func() bool {
		d.Close()
		time.Sleep(2 * time.Second)
		last := f
		f = d.footprint()
		return f == last
	})
	return f
}

func TestSoakClaimAndStop(t *testing.T) {
	n, ref := newNode(t), busybox.ref(t)
	d := n.serve(ref, 2, "--interval", "1h")
	server := newGreeter(t)
	cycle := func(i int) {
		s := d.claim(ref, host.StartOptions{
			Allow: []string{server.entry}, Ports: []host.Port{{Guest: 8080}}, Secrets: []host.Secret{{ID: "job", Value: fmt.Append(nil, i)}},
		})
		if i%10 == 0 {
			assertEqual(t, "output", shell(t, s, "cat /run/secrets/job; wget -qO- "+server.url), fmt.Sprint(i, "hello"))
		}
		must(t, s.Stop(t.Context()))
	}
	for i := range 10 {
		cycle(i)
	}
	before := d.atRest()
	for i := range 1000 {
		cycle(i)
	}
	assertEqual(t, "footprint", d.atRest(), before)
	t.Logf("%+v; %+v", before, d.pool())
	assertEqual(t, "failures", d.pool().Failures, 0)
}
