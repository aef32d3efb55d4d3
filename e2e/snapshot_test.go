package e2e

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

func (n *node) id(args ...string) string {
	n.t.Helper()
	return strings.TrimSpace(n.ok("sbxpull", args...).stdout)
}

// sharedS3 is testserver.S3 for a parallel test, whose nodes alone get its variables.
func sharedS3(t *testing.T) *testserver.S3Server { return testserver.S3(keepsEnv{t}) }

type keepsEnv struct{ testing.TB }

func (keepsEnv) Setenv(string, string) {}

// typeInto stands in for a browser: a process that has a text only in its memory.
func (n *node) typeInto(id, text string) {
	n.t.Helper()
	n.sh(id, "mkfifo /tmp/ask /tmp/answer")
	n.ok("sbxpull", "exec", "-d", "-e", "TEXT="+text, id, "--", "sh", "-c", "echo typed; while read x </tmp/ask; do echo $TEXT >/tmp/answer; done")
}

const readTyped = "echo >/tmp/ask; cat /tmp/answer"

func TestForkPauseAndMove(t *testing.T) {
	t.Parallel()
	n, ref, s3, key := newNode(t), busybox.ref(t), sharedS3(t), filepath.Join(t.TempDir(), "key")
	n.env = testserver.S3Env(s3.URL)
	id := n.start(ref, "--name", "work", "--label", "job=7", "-e", "A=1").ID
	n.typeInto("work", "hello")
	n.sh(id, "echo disk >file; echo memory >/dev/shm/file")
	const look, seen = readTyped + "; cat file /dev/shm/file; echo $A", "hello\ndisk\nmemory\n1"
	const identity = "hostname; cat /etc/machine-id"

	forks := strings.Fields(n.id("fork", id, "--count", "3"))
	identities := map[string]bool{n.sh(id, identity): true}
	n.ok("sbxpull", "stop", id)
	for _, fork := range forks {
		assertEqual(t, "a fork", n.sh(fork, look), seen)
		identities[n.sh(fork, identity)] = true
	}
	assertEqual(t, "identities", len(identities), 4)
	n.ok("sbxpull", "stop", forks[1], forks[2])

	moved, was := forks[0], n.sh(forks[0], identity)
	n.ok("sbxbuild", "keygen", key)
	n.ok("sbxpull", "pause", moved, "--push", s3.Ref("paused:1"), "--sign-key", key+".key")
	n.assertNoSandboxes()
	other := newNode(t)
	other.env = n.env
	assertEqual(t, "its id", other.id("resume", s3.Ref("paused:1"), "--key", key+".pub"), moved)
	assertEqual(t, "on another host", other.sh(moved, look+";"+identity), seen+"\n"+was)
	assertEqual(t, "its labels", other.id("ps", "-q", "--filter", "label=job=7"), moved)
	var processes []host.Process
	other.json(&processes, "sbxpull", "top", moved)
	pid := fmt.Sprint(processes[slices.IndexFunc(processes, func(p host.Process) bool { return strings.Contains(fmt.Sprint(p), "typed") })].PID)
	other.ok("sbxpull", "kill", moved, pid)
	assertEqual(t, "its process's output", other.try("sbxpull", "attach", moved, pid).stdout, "typed\n")
}

func TestPauseKeepsWhatASandboxWasGiven(t *testing.T) {
	t.Parallel()
	n, ref, server := newNode(t), hooked.ref(t), newGreeter(t)
	dir := writeTree(t, map[string]string{"token": "first-value", "project/a": "a"})
	info := n.start(ref, "--name", "work", "-e", "JOB_KEY=k", "--state", "v", "--state-size", "64MiB", "--project", dir+"/project", "--project-rw",
		"--allow", server.entry, "-p", "0:8080", "--secret", "id=token,src="+dir+"/token", "--ttl", "1h")
	n.sh(info.ID, "rm /tmp/hook; echo b >/project/b; echo kept >/state/file; httpd -p 8080 -h /srv")
	for _, args := range [][]string{{"fork"}, {"snapshot"}, {"pause", "--push", "file://" + dir + "/store/x:1"}} {
		n.fails("state volume v", "sbxpull", append(args, "work")...)
	}
	n.ok("sbxpull", "pause", "work")
	n.assertNoSandboxes()
	assertEqual(t, "ps", n.id("ps", "-q")+"|"+n.id("ps", "-q", "--filter", "state=paused"), "|"+info.ID)
	n.fails("is paused", "sbxpull", "exec", "work", "--", "true")
	n.fails("paused sandbox", "sbxpull", "start", ref, "--state", "v")
	n.fails("paused sandbox", "sbxpull", "state", "rm", "v")
	n.fails("has the name", "sbxpull", "start", ref, "--name", "WORK")
	if record := readFile(t, filepath.Join(n.dirs.Paused(), info.ID, "capture.json")); strings.Contains(record, base64.StdEncoding.EncodeToString([]byte("first-val"))) {
		t.Error("the secret's value is kept with the paused sandbox")
	}
	n.ok("sbxpull", "gc", "--all")
	removeAll(t, n.dirs.Cache)
	fatal.If(t, os.WriteFile(dir+"/token", []byte("second-value"), 0o600))

	// A resume that cannot have its port leaves it paused.
	taken := must1(net.Listen("tcp", info.Ports[0].Address))(t)
	n.fails("in use", "sbxpull", "resume", "work")
	taken.Close()
	var resumes sync.WaitGroup
	for range 2 {
		resumes.Go(func() {
			assertEqual(t, "resume", n.try("sbxpull", "resume", "work"), result{info.ID + "\n", info.Ports[0].Address + " leads to port 8080\n", 0})
		})
	}
	resumes.Wait()
	assertEqual(t, "after the resume", n.sh("work", "test ! -e /tmp/hook; cat /run/secrets/token /project/a /project/b /state/file; wget -qO- "+server.url),
		"second-valueab\nkept\nhello")
	reply, err := http.Get("http://" + info.Ports[0].Address)
	fatal.If(t, err)
	reply.Body.Close()
	assertEqual(t, "its port", reply.StatusCode, http.StatusOK)
	assertEqual(t, "it has a deadline", n.info(info.ID).Expires.IsZero(), false)

	n.sh("work", "echo more >>/state/file")
	n.ok("sbxpull", "update", "work", "--ttl", "1ms", "--on-ttl", "pause")
	eventually(t, "it is paused", func() bool { return n.info(info.ID).State == host.StatePaused })
	n.ok("sbxpull", "stop", "work")
	assertEqual(t, "the volume", n.id("run", ref, "--state", "v", "--", "cat", "/state/file"), "kept\nmore")
	for _, dir := range []string{n.dirs.Paused(), n.dirs.Captures(), n.dirs.Views()} {
		eventually(t, dir+" is empty", func() bool { left, _ := os.ReadDir(dir); return len(left) == 0 })
	}
}

func TestSnapshotsAreTemplates(t *testing.T) {
	t.Parallel()
	n, server := newNode(t), newGreeter(t)
	n.env = []string{"KEY=a-secret-that-nobody-read"}
	id := n.start(busybox.ref(t), "--secret", "id=key,env=KEY", "--allow", server.entry, "--project", writeTree(t, map[string]string{"a": "project"})).ID
	sandbox := must1(n.host().Sandbox(id))(t)

	// A command and a connection are open across it all.
	n.sh(id, "echo one >file")
	stdin, typed := io.Pipe()
	var echoed bytes.Buffer
	ended := make(chan error, 1)
	go func() {
		_, err := sandbox.Exec(t.Context(), host.Command{Argv: []string{"cat"}, Stdin: stdin, Stdout: &echoed})
		ended <- err
	}()
	fmt.Fprint(typed, "before ")
	conn := must1(sandbox.Dial(t.Context(), 8080))(t)
	defer conn.Close()
	assertEqual(t, "its name", n.id("snapshot", id, "-t", "work:1"), "work:1")
	fmt.Fprint(typed, "after")
	fatal.If(t, errors.Join(typed.Close(), <-ended))
	fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
	assertContains(t, echoed.String()+string(must1(io.ReadAll(conn))(t)), "before after", "served")

	exported := filepath.Join(t.TempDir(), "files")
	n.ok("sbxpull", "export", "work:1", exported)
	assertEqual(t, "traces of the secret", n.finish(exec.Command("grep", "-rl", "a-secret-that", exported)), result{code: 1})
	child := n.start("work:1").ID
	assertEqual(t, "it grants nothing", n.sh(child, "cat file /project/a; ls /run/secrets; wget -qO- "+server.url+" 2>/dev/null || echo ' closed'"), "one\nproject closed")
	n.sh(child, "echo two >>file")
	n.ok("sbxpull", "commit", child, "-t", "work:2")
	assertEqual(t, "a snapshot of a snapshot", n.id("run", "work:2", "--", "cat", "file", "/project/a"), "one\ntwo\nproject")
	n.fails("not a paused sandbox", "sbxpull", "resume", "work:2")

	store := "file://" + t.TempDir() + "/work:1"
	n.fails("--include-project", "sbxpull", "snapshot", id, "--push", store)
	n.sh(id, "cp /run/secrets/key /dev/shm/copy")
	n.fails("--include-secrets", "sbxpull", "pause", id, "--push", store, "--include-project")
	n.fails("--include-secrets", "sbxpull", "snapshot", n.id("fork", id))
	n.ok("sbxpull", "snapshot", id, "--push", store, "--include-project", "--include-secrets")
	n.fails("--include-secrets", "sbxpull", "snapshot", n.start(store).ID, "--push", store, "--include-project")
	assertEqual(t, "the source's secret", n.sh(id, "cat /run/secrets/key"), "a-secret-that-nobody-read")
}

func TestALazySandboxMovesThroughEveryKindOfStore(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it is about the stores")
	n := lazyNode(t)
	id := n.start(busybox.ref(t), "--lazy", "--no-fill").ID
	n.typeInto(id, "hello")
	assertEqual(t, "a fork", n.sh(n.id("fork", id), readTyped), "hello")
	s3 := sharedS3(t)
	n.env = testserver.S3Env(s3.URL)
	for _, ref := range []string{testserver.Registry(t).Ref("moved:1"), s3.Ref("moved:1"), "file://" + t.TempDir() + "/moved:1"} {
		n.ok("sbxpull", "pause", id, "--push", ref)
		next := lazyNode(t)
		n, next.env = next, n.env
		assertEqual(t, "its id", n.id("resume", "--lazy", ref), id)
		assertEqual(t, "from "+ref, n.sh(id, readTyped), "hello")
	}
}

// Whenever its caller is killed, or its store or disk fails, a sandbox is running or paused, and whole.
func TestACaptureThatIsCutShort(t *testing.T) { cutCapturesShort(t, 6) }

func cutCapturesShort(t *testing.T, kills int) {
	t.Parallel()
	skipInLab(t, "the driver's own tests fail captures there")
	n, s3 := newNode(t), sharedS3(t)
	proxy := testserver.Proxy(t, s3.URL)
	n.env = testserver.S3Env(proxy.URL)
	small := os.MkdirAll(n.dirs.Data, 0o700) == nil && unix.Mount("tmpfs", n.dirs.Data, "tmpfs", 0, "size=256m") == nil
	if small {
		defer unix.Unmount(n.dirs.Data, unix.MNT_DETACH) //nolint:errcheck // it was just mounted
	}
	id, random := n.start(busybox.ref(t)).ID, rand.New(rand.NewPCG(1, 2))
	defer n.try("sbxpull", "stop", id)
	n.typeInto(id, "hello")
	whole := func(after string) {
		// A command waits for a pause that is under way, and a resume for one that is over.
		if r := n.try("sbxpull", "exec", id, "--", "true"); r.code != 0 {
			assertContains(t, r.stderr, "is paused")
			n.ok("sbxpull", "resume", id)
		}
		assertEqual(t, "after "+after, n.sh(id, readTyped)+n.id("ps", "-aq", "--filter", "state=paused"), "hello")
	}
	pause := []string{"pause", id, "--push", s3.Ref("cut:1")}
	began := time.Now()
	n.ok("sbxpull", pause...)
	usual := time.Since(began)
	whole("a pause")
	for i := range kills {
		args := [][]string{pause, {"snapshot", id}, {"resume", id}}[i%3]
		if args[0] == "resume" {
			n.ok("sbxpull", "pause", id)
		}
		cmd := n.command("sbxpull", args...)
		fatal.If(t, cmd.Start())
		time.Sleep(time.Duration(float64(usual) * math.Pow(random.Float64(), 3)))
		_, _ = cmd.Process.Kill(), cmd.Wait()
		if args[0] == "resume" {
			n.ok("sbxpull", args...)
		}
		whole("a killed " + args[0])
	}

	n.env = append(n.env, "AWS_SECRET_ACCESS_KEY=wrong-key")
	n.fails("denied", "sbxpull", pause...)
	assertEqual(t, "after a store's refusal", n.info(id).State, host.StateRunning)
	for _, free := range []int64{0, 256 << 10} {
		if small {
			empty := storetest.Disk{Dir: n.dirs.Data}.Fill(t, free)
			n.fails("no space", "sbxpull", "pause", id)
			empty()
			whole("a full disk")
		}
	}
	n.ok("sbxpull", "pause", id)
	whole("them all")
}

func TestRandomCapturesKeepEveryFile(t *testing.T) { captureAtRandom(t, 1, 14) }

// captureAtRandom checks guests' files, on the disk and in memory, against a model.
func captureAtRandom(t *testing.T, seed uint64, steps int) {
	t.Parallel()
	skipInLab(t, "it starts many guests")
	type modelled struct {
		*host.Sandbox
		files map[string][]byte
	}
	n, ctx, random := newNode(t), t.Context(), rand.New(rand.NewPCG(seed, 0))
	h := n.host()
	live := []modelled{{must1(h.Start(ctx, busybox.ref(t), host.StartOptions{}))(t), map[string][]byte{}}}
	for step := range steps {
		s := &live[random.IntN(len(live))]
		data := make([]byte, random.IntN(200_000)) // zeros over older data must count too
		if random.IntN(4) > 0 {
			_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(step)}).Read(data)
		}
		name := fmt.Sprint([]string{"/tmp/f", "/dev/shm/f"}[random.IntN(2)], random.IntN(3))
		fatal.If(t, s.WriteFile(ctx, name, data, 0o644))
		s.files[name] = data
		next := modelled{files: maps.Clone(s.files)}
		switch random.IntN(3) {
		case 0:
			next.Sandbox = must1(s.Fork(ctx, 1, host.StartOptions{}))(t)[0]
		case 1:
			next.Sandbox = must1(h.Start(ctx, must1(s.Snapshot(ctx, host.SnapshotOptions{Tag: fmt.Sprint("model:", step)}))(t).Ref, host.StartOptions{}))(t)
		default:
			must1(s.Pause(ctx, host.SnapshotOptions{}))(t)
			s.Sandbox = must1(h.Resume(ctx, s.ID(), host.StartOptions{}))(t)
		}
		if next.Sandbox != nil {
			live = append(live, next)
		}
		if len(live) > 2 {
			fatal.If(t, live[0].Stop(ctx))
			live = live[1:]
		}
		for _, s := range live {
			for name, want := range s.files {
				if got, err := s.ReadFile(ctx, name, 1<<20); err != nil || !bytes.Equal(got, want) {
					t.Fatalf("seed %d, step %d: %s differs in %s: %v", seed, step, name, s.ID(), err)
				}
			}
		}
	}
}

func TestSnapshotsAndUpdatesThroughTheDaemon(t *testing.T) {
	t.Parallel()
	n, ref, ctx, server := newNode(t), busybox.ref(t), t.Context(), newGreeter(t)
	d := n.serve(ref, 1)
	s := d.claim(ref, host.StartOptions{Name: "work", Labels: map[string]string{"job": "7"}})
	fetch := "wget -qO- " + server.url + " 2>/dev/null || echo closed"
	fatal.If(t, s.Update(ctx, host.Update{Allow: []string{server.entry}, Ports: []host.Port{{Guest: 8080}}, TTL: new(time.Hour)}))
	assertEqual(t, "once allowed", shell(t, s, fetch), "hello")
	assertIs(t, s.Update(ctx, host.Update{Revoke: []string{server.entry}, Close: []string{"9"}}), host.ErrInvalidOption)
	fork := must1(s.Fork(ctx, 1, host.StartOptions{Labels: map[string]string{"role": "fork"}}))(t)[0]
	assertEqual(t, "a fork keeps the allowlist", shell(t, fork, fetch), "hello")
	assertEqual(t, "and the deadline, but no port or name", fmt.Sprint(fork.Info().Expires.IsZero(), fork.Info().Ports, fork.Info().Name), "false []")
	closed := must1(s.Fork(ctx, 1, host.StartOptions{Allow: []string{}}))(t)[0]
	assertEqual(t, "a fork with an empty allowlist", shell(t, closed, fetch), "closed")
	over, cancel := context.WithCancel(ctx)
	cancel()
	fatal.If(t, closed.Stop(over))
	address := s.Info().Ports[0].Address
	fatal.If(t, s.Update(ctx, host.Update{Revoke: []string{server.entry}, Close: []string{"8080"}}))
	assertEqual(t, "once revoked", shell(t, s, fetch), "closed")
	must1(net.Listen("tcp", address))(t).Close()
	if stats := must1(s.Stats(ctx))(t); stats.CPU <= 0 || stats.PrivateMemory <= 0 || stats.Memory < stats.PrivateMemory || stats.Disk <= 0 || stats.Received <= 0 {
		t.Errorf("stats: %+v", stats)
	}
	assertContains(t, n.id("stats"), s.ID(), fork.ID())

	store := "file://" + t.TempDir() + "/work"
	if saved := must1(s.Snapshot(ctx, host.SnapshotOptions{Push: store + ":snapshot"}))(t); saved.Stored <= 0 || saved.Stored >= saved.Changed {
		t.Errorf("snapshot: %+v", saved)
	}
	for _, what := range []string{"work", store + ":paused"} {
		must1(s.Pause(ctx, host.SnapshotOptions{Push: store + ":paused"}))(t)
		_, err := s.Stats(ctx)
		assertIs(t, err, host.ErrPaused)
		found := must1(d.Find(ctx, "label=job=7", "state=paused"))(t)
		assertEqual(t, "paused", len(found) == 1 && found[0].ID == s.ID(), true)
		resumed := must1(d.Resume(ctx, what, host.StartOptions{}))(t)
		assertEqual(t, "resumed", shell(t, resumed, "hostname")+resumed.Info().Name, s.ID()+"work")
	}
	must1(s.Pause(ctx, host.SnapshotOptions{}))(t)
	_, err := d.Resume(ctx, store+":paused", host.StartOptions{})
	assertIs(t, err, host.ErrConflict) // it would replace later work
	assertEqual(t, "an unknown filter", n.try("sbxpull", "ps", "--filter", "lable=job").code, 2)
	for _, query := range []string{"filter=lable=job", "label=job=7"} {
		assertContains(t, d.get("/v1/sandboxes?"+query), `"invalid"`)
	}
}
