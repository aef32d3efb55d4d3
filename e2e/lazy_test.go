package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// coldData has a file in its memory that its rehearsal never read. /tmp/sum
// holds the file's checksum.
var coldData = &sharedTemplate{name: "cold", recipe: func(t *testing.T) (string, []string) {
	return writeTree(t, map[string]string{"template.yaml": `
name: cold
from: ` + busyboxImage(t) + `
cpus: 1
memory: 192MiB
disk: 256MiB
warmup: head -c 6000000 /dev/urandom > /dev/shm/data && md5sum /dev/shm/data > /tmp/sum
check: test -s /tmp/sum
`}), nil
}}

const readColdData = "md5sum -c /tmp/sum"

// lazyNode has an empty cache. When its test ends, no server or mount may remain.
func lazyNode(t *testing.T) *node {
	if err := lazyfs.Available(); err != nil {
		t.Skip(err)
	}
	n := newNode(t)
	t.Cleanup(func() {
		for id := range strings.FieldsSeq(n.try("sbxpull", "ps", "-aq").stdout) {
			n.try("sbxpull", "stop", id)
		}
		eventually(t, "the page server has ended and left no mount", func() bool {
			mounts, _ := os.ReadFile("/proc/self/mountinfo")
			return len(processesIn(n.dirs.Templates())) == 0 && !bytes.Contains(mounts, []byte(n.home))
		})
	})
	return n
}

// serveColdData copies the template to S3, which the node reaches through the
// returned proxy.
func (n *node) serveColdData() (string, *testserver.ProxyServer) {
	s3 := testserver.S3(n.t)
	proxy, ref := testserver.Proxy(n.t, s3.URL), s3.Ref("cold:latest")
	n.env = testserver.S3Env(proxy.URL)
	n.ok("sbxbuild", "copy", coldData.ref(n.t), ref)
	proxy.Traffic()
	return ref, proxy
}

func (n *node) cachedTemplate() cache.Info {
	var infos []cache.Info
	if n.json(&infos, "sbxpull", "cache", "ls"); len(infos) != 1 {
		n.t.Fatalf("the cache holds %+v", infos)
	}
	return infos[0]
}

func (n *node) awaitPageFailure(sandbox host.SandboxInfo, reason string) {
	n.t.Helper()
	var all []host.SandboxInfo
	eventually(n.t, "the sandbox is reported and its VMM has ended", func() bool {
		n.json(&all, "sbxpull", "ps", "-a")
		return len(all) == 1 && all[0].Reason != "" && len(processesIn(n.dirs.Sandboxes(), n.dirs.Disks())) == 0
	})
	assertEqual(n.t, "the sandbox", all[0].ID, sandbox.ID)
	assertContains(n.t, all[0].Reason, "pages could not be read", reason)
}

func TestLazyStartServesPagesAndThenFills(t *testing.T) {
	n := lazyNode(t)
	ref, proxy := n.serveColdData()
	first := n.start(ref, "--lazy", "--no-fill")
	n.sh(first.ID, "test -s /tmp/sum")
	started := proxy.Traffic()
	assertContains(t, n.sh(first.ID, readColdData), "OK")
	if got := proxy.Traffic(); got.BytesDown < 2<<20 || n.cachedTemplate().Whole {
		t.Errorf("the start read %d bytes, and the cold file only %d more", started.BytesDown, got.BytesDown)
	}

	assertContains(t, n.ok("sbxpull", "run", "--lazy", ref, "--", "/bin/sh", "-c", readColdData).stdout, "OK")
	eventually(t, "the fill has made the template whole", func() bool { return n.cachedTemplate().Whole })
	proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Deny })
	assertContains(t, n.sh(first.ID, "echo 3 > /proc/sys/vm/drop_caches; cat /bin/busybox > /dev/null; "+readColdData, "-u", "root"), "OK")
	n.ok("sbxpull", "stop", first.ID)
	assertContains(t, n.ok("sbxpull", "run", "--lazy", ref, "--", "/bin/sh", "-c", readColdData).stdout, "OK")
	n.ok("sbxpull", "cache", "verify")
}

func TestLazySandboxIsStoppedWhenItsStoreFails(t *testing.T) {
	n := lazyNode(t)
	timeout := "5s"
	if inLab {
		timeout = "30s"
	}
	if err := os.WriteFile(n.dirs.ConfigFile(), []byte("lazy_timeout: "+timeout), 0o600); err != nil {
		t.Fatal(err)
	}
	ref, proxy := n.serveColdData()
	sandbox := n.start(ref, "--lazy", "--no-fill")
	proxy.SetFaults(func(*http.Request) testserver.Fault { return testserver.Stall })
	// Had it read zeros, md5sum would have run to its end and said so.
	r := n.fails("pages could not be read", "sbxpull", "exec", sandbox.ID, "--", "/bin/sh", "-c", readColdData)
	assertEqual(t, "its output", r.stdout, "")
	n.awaitPageFailure(sandbox, "lazy_timeout")
}

func TestLazySandboxIsStoppedWhenItsServerIsKilled(t *testing.T) {
	n, ref := lazyNode(t), coldData.ref(t)
	sandbox := n.start(ref, "--lazy", "--no-fill")
	reader := n.command("sbxpull", "exec", sandbox.ID, "--", "/bin/sh", "-c", "echo reading; while "+readColdData+" >/dev/null; do :; done; echo wrong")
	output, err := reader.StdoutPipe()
	if err = errors.Join(err, reader.Start()); err != nil {
		t.Fatal(err)
	}
	var word string
	if _, err := fmt.Fscan(output, &word); err != nil {
		t.Fatal(err)
	}

	killed := 0
	for _, pid := range processesIn(n.dirs.Templates()) {
		cmdline, _ := os.ReadFile(filepath.Join("/proc", fmt.Sprint(pid), "cmdline"))
		if bytes.HasPrefix(cmdline, []byte("sbx-lazyfs\x00")) && syscall.Kill(pid, syscall.SIGKILL) == nil {
			killed++
		}
	}
	assertEqual(t, "servers killed", killed, 1)
	if _, err := fmt.Fscan(output, &word); err == nil || reader.Wait() == nil {
		t.Errorf("the command went on, and said %q", word)
	}
	n.awaitPageFailure(sandbox, "has ended")

	assertContains(t, n.ok("sbxpull", "run", "--lazy", "--no-fill", ref, "--", "/bin/sh", "-c", readColdData).stdout, "OK")
}

func TestSyncInspectAndGC(t *testing.T) {
	n, ref := newNode(t), coldData.ref(t)
	assertContains(t, n.ok("sbxbuild", "inspect", ref).stdout, "cold", "Hot set", "rootfs.ext4")
	lists := writeTree(t, map[string]string{
		"good.yaml": "- " + ref, "none.yaml": "templates: []", "broken.yaml": "template: x",
		"missing.yaml": "- " + ref + "\n- " + strings.Replace(ref, ":latest", ":absent", 1),
	})
	assertEqual(t, "a broken list's status", n.fails("broken.yaml:1", "sbxpull", "sync", "-f", lists+"/broken.yaml").code, 2)
	assertContains(t, n.fails("absent", "sbxpull", "sync", "-f", lists+"/missing.yaml").stdout, "downloaded", "failed")
	assertContains(t, n.ok("sbxpull", "sync", "-f", lists+"/good.yaml").stdout, "up to date")
	n.fails("", "sbxpull", "pull", ref, "--key", "")
	n.ok("sbxpull", "gc", "--all")
	assertEqual(t, "wanted", n.cachedTemplate().Wanted, true)

	sandbox := n.start(ref)
	n.ok("sbxpull", "sync", "-f", lists+"/none.yaml")
	n.ok("sbxpull", "gc", "--all")
	assertEqual(t, "in use", n.cachedTemplate().InUse, true)
	n.ok("sbxpull", "stop", sandbox.ID)
	eventually(t, "gc removes it", func() bool { return strings.Contains(n.ok("sbxpull", "gc", "--all").stdout, "removed") })
}

func TestACloneOutlivesItsPrunedBuild(t *testing.T) {
	t.Parallel()
	n, repo := newNode(t), "file://"+t.TempDir()+"/app"
	n.ok("sbxbuild", "copy", coldData.ref(t), repo+":latest")
	sandbox := n.start(repo + ":latest")
	n.ok("sbxbuild", "copy", busybox.ref(t), repo+":latest")
	n.ok("sbxpull", "pull", repo+":latest")
	assertContains(t, n.ok("sbxbuild", "prune", repo, "--keep-last", "1", "--grace", "0s").stdout, "deleted 1 of 2 builds")
	n.ok("sbxpull", "gc", "--all")
	assertContains(t, n.sh(sandbox.ID, readColdData), "OK")
}
