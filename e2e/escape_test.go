package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// These are ways in which a sandbox could outlive its end, or end unseen.

func (n *node) info(id string) (found host.SandboxInfo) {
	n.t.Helper()
	var all []host.SandboxInfo
	n.json(&all, "sbxpull", "ps", "-a")
	if i := slices.IndexFunc(all, func(info host.SandboxInfo) bool { return info.ID == id }); i >= 0 {
		found = all[i]
	}
	return found
}

func isRunning(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !bytes.Contains(stat, []byte(") Z "))
}

func TestAFrozenGuestEndsAndIsListedUntilThen(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	info := n.start(busybox.ref(t), "--state", "v", "--state-size", "64MiB")
	sandbox := must1(n.host().Sandbox(info.ID))(t)
	n.sh(info.ID, `mkdir /tmp/cg; mount -t cgroup2 none /tmp/cg; mkdir /tmp/cg/ice
		(sleep 1; echo 1 >/tmp/cg/ice/cgroup.procs; echo frozen >/dev/console; echo 1 >/tmp/cg/ice/cgroup.freeze) >/dev/null 2>&1 &`, "-u", "root")
	eventually(t, "the agent is frozen", func() bool { return strings.Contains(n.ok("sbxpull", "logs", info.ID).stdout, "frozen") })
	var copies sync.WaitGroup
	for i := range 30 {
		copies.Go(func() { _ = sandbox.WriteFile(t.Context(), fmt.Sprint("f", i), make([]byte, 1<<20), 0o644) })
	}
	fatal.If(t, sandbox.SetTTL(t.Context(), 2*time.Second))
	eventually(t, "it is no longer listed as running", func() bool { return n.info(info.ID).State != host.StateRunning })
	if isRunning(info.VMMPID) {
		_ = syscall.Kill(info.PID, syscall.SIGKILL)
		t.Fatal("its VMM runs on")
	}
	copies.Wait()
	assertContains(t, n.info(info.ID).Reason, "time-to-live", "not flushed")
}

func TestIdleConnectionsLeaveRoomForCommandsAndTheFlush(t *testing.T) {
	t.Parallel()
	skipInLab(t, "a thousand connections take minutes there")
	n, ref := newNode(t), busybox.ref(t)
	info := n.start(ref, "--state", "v", "--state-size", "64MiB", "-p", "0:8080")
	// The server accepts nothing, so the connections cost the guest no process.
	n.sh(info.ID, "killall -STOP httpd; echo kept >/state/file")
	var conns []net.Conn
	for range 1100 {
		conns = append(conns, must1(net.Dial("tcp", info.Ports[0].Address))(t))
	}
	assertEqual(t, "a command beside them", n.sh(info.ID, "echo on"), "on")
	for _, conn := range conns {
		conn.Close()
	}
	assertEqual(t, "a command after them", n.sh(info.ID, "echo on"), "on")
	n.ok("sbxpull", "stop", info.ID)
	assertEqual(t, "the file", n.ok("sbxpull", "run", ref, "--state", "v", "--", "cat", "/state/file").stdout, "kept\n")
}

func TestSandboxesAreReachedWithABrokenConfigAndNoCache(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	n.env = []string{"AWS_SECRET_ACCESS_KEY=hunter22", "no_proxy=example.test"}
	d := n.serve(ref, 0)
	info := n.start(ref)
	if env := readFile(t, fmt.Sprintf("/proc/%d/environ", info.PID)); strings.Contains(env, "hunter22") || !strings.Contains(env, "no_proxy=example.test") {
		t.Error("the supervisor has a store's key, or lacks a proxy setting")
	}
	fatal.If(t, os.WriteFile(n.dirs.ConfigFile(), []byte("cach_size: 1GiB\n"), 0o600))
	removeAll(t, n.dirs.Cache)

	n.fails("cach_size", "sbxpull", "start", ref)
	assertEqual(t, "ps", n.ok("sbxpull", "ps", "-q").stdout, info.ID+"\n")
	assertEqual(t, "exec", n.sh(info.ID, "echo on"), "on")
	for _, args := range [][]string{{"logs", info.ID}, {"state", "ls"}, {"cache", "ls"}, {"cp", info.ID + ":/tmp/warmed", t.TempDir()}} {
		n.ok("sbxpull", args...)
	}
	d.Close()
	eventually(t, "the daemon listens again", func() bool {
		all, _ := d.Sandboxes(t.Context())
		return len(all) == 1
	})
	n.ok("sbxpull", "stop", info.ID)
	assertEqual(t, "its VMM runs", isRunning(info.VMMPID), false)
}

func TestASandboxEndsWithItsDirectory(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	info := n.start(busybox.ref(t))
	removeAll(t, n.home)
	eventually(t, "its VMM has ended", func() bool { return !isRunning(info.VMMPID) })
}

func TestAFullDiskIsNamedInTheRecord(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	if err := unix.Mount("tmpfs", n.home, "tmpfs", 0, "size=160m"); err != nil {
		t.Skipf("mounting a small disk: %v", err)
	}
	defer unix.Unmount(n.home, unix.MNT_DETACH) //nolint:errcheck // it was just mounted
	info := n.start(ref)
	n.fails("no space is left on the disk that holds "+n.home, "sbxpull", "exec", info.ID, "--", "dd", "if=/dev/zero", "of=big", "bs=1M", "count=150")
	assertEqual(t, "cause", n.info(info.ID).Cause, "disk")
	n.fails(n.home, "sbxpull", "logs", info.ID)
}

func TestAnotherProgramCanSupervise(t *testing.T) {
	t.Parallel()
	n, program := newNode(t), filepath.Join(binDir, "sbxpull")
	h := must1(host.Open(host.Options{Home: n.home, Supervisor: program}))(t)
	info := must1(h.Start(t.Context(), busybox.ref(t), host.StartOptions{}))(t).Info()
	assertEqual(t, "the supervisor's program", must1(os.Readlink(fmt.Sprintf("/proc/%d/exe", info.PID)))(t), program)
}

func TestTheDaemonBlamesACallerForItsMistakes(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	n.serve(ref, 0)
	web := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return unixsock.Dial(n.dirs.DaemonSocket())
	}}}
	call := func(request, body string) (int, string) {
		method, path, _ := strings.Cut(request, " ")
		reply, err := web.Do(must1(http.NewRequest(method, "http://daemon/v1/sandboxes"+path, strings.NewReader(body)))(t))
		fatal.If(t, err)
		defer reply.Body.Close()
		return reply.StatusCode, string(must1(io.ReadAll(reply.Body))(t))
	}
	claim := func(fields string) string { return fmt.Sprintf(`{"template": %q, %s}`, ref, fields) }
	var info host.SandboxInfo
	_, body := call("POST ", claim(`"env": {"A": "1=2"}, "ports": [{"guest": 80}]`))
	fatal.If(t, json.Unmarshal([]byte(body), &info))
	_, body = call("POST /"+info.ID+"/exec", `{"argv": ["sh", "-c", "[ $A$B = 1=23 ]"], "env": {"B": "3"}}`)
	assertContains(t, body, `"code":0`)

	for _, c := range [][2]string{
		{"POST ", claim(`"project": "/no/such/directory"`)},
		{"POST ", claim(`"env": {"A": 1}`)},
		{"POST ", claim(`"auditLog": "/proc-not/../dev/null/x"`)},
		{"POST ", claim(`"state": "tiny", "stateSize": 1`)},
		{"POST ", claim(`"secrets": [{"id": "a", "command": "false"}]`)},
		{"POST ", claim(`"ports": [{"guest": 80, "address": "` + info.Ports[0].Address + `"}]`)},
		{"POST /" + info.ID + "/ports", `{"guest": 80, "address": "192.0.2.77:80"}`},
		{"POST /" + info.ID + "/exec", `{"argv": ["true"], "user": "nobody-here"}`},
		{"POST /" + info.ID + "/exec", `{"argv": ["true"], "workdir": "/tmp/baked"}`},
		{"GET /" + info.ID + "/file?path=/tmp", ""},
		{"GET /" + info.ID + "/file?path=/tmp/baked&limit=1", ""},
		{"PUT /" + info.ID + "/file?path=/tmp/baked/x", "x"},
		{"PUT /" + info.ID + "/archive?path=/tmp/", strings.Repeat("not a tar", 100)},
		{"GET /" + info.ID + "/changes", ""},
	} {
		if status, body := call(c[0], c[1]); status/100 != 4 && !strings.Contains(body, `{"error":{"code":"invalid"`) { // a command's stream has begun by then
			t.Errorf("%s %.200s: %d %s", c[0], c[1], status, body)
		}
	}
}
