package machine_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

func TestCapture(t *testing.T) {
	driver := chooseDriver(t)
	template := buildTemplate(t, driver, 192<<20)
	for name, test := range map[string]func(*testing.T, vmm.Driver, snapshotfmt.Bundle){
		"Generations": testGenerations, "Streams": testStreams, "Failures": testFailures,
		"Secrets": testSecrets, "Confined": testConfined, "OldAgent": testOldAgent,
	} {
		t.Run(name, func(t *testing.T) { test(t, driver, template) })
	}
}

const (
	writeFiles = "head -c 300000 /dev/urandom > /file.$$; head -c 300000 /dev/urandom > /dev/shm/file.$$;"
	sumFiles   = "md5sum /file.* /dev/shm/file.*"
)

// attach starts a command that prints its pid and then copies its input.
func (c *clone) attach(terminal *guest.Terminal) (pid string, in io.WriteCloser, out io.Reader) {
	stdin, in := io.Pipe()
	out, stdout := io.Pipe()
	go func() {
		_, err := c.Guest.Exec(c.t.Context(), guest.Command{Argv: []string{"sh", "-c", "echo $$; exec cat"}, Stdin: stdin, Stdout: stdout, Terminal: terminal})
		stdout.CloseWithError(err)
	}()
	_, err := fmt.Fscanln(out, &pid)
	fatal.If(c.t, err)
	return pid, in, out
}

func testGenerations(t *testing.T, driver vmm.Driver, bundle snapshotfmt.Bundle) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "served") }))
	defer server.Close()
	address := strings.Replace(server.Listener.Addr().String(), "127.0.0.1", wire.HostName, 1)
	network := egress.Config{Policy: egress.Policy{Allow: []string{address}}}

	c := start(t, driver, bundle)
	fatal.If(t, c.ServeNetwork(network))
	daemon := c.run("sleep 1000 >/dev/null 2>&1 & echo $!")
	for generation, edit := range []string{
		`hosts=$(cat /etc/hosts); printf '10.0.0.1 added\n%s\n' "$hosts" > /etc/hosts`,
		`hosts=$(cat /etc/hosts); printf '%s\n10.0.0.1 added\n' "${hosts#*added?}" > /etc/hosts`, // of the same size
		"",
	} {
		c.run(writeFiles + edit)
		attached, _, _ := c.attach(nil)
		sums, hosts, id := c.run(sumFiles), c.run("cat /etc/hosts"), c.run("cat /etc/machine-id")
		bundle, _ = c.capture()
		if got := c.run("kill -0 " + attached + "; wget -qO- http://" + address); got != "served" {
			t.Errorf("the source fetched %q", got)
		}
		c.run("rm /file.* /dev/shm/file.*")
		fatal.If(t, c.Close())

		parent := c.spec.ID
		c = restore(t, driver, bundle, t.TempDir())
		name := c.spec.ID
		if resumed := edit == ""; resumed {
			name = parent
			fatal.If(t, c.Guest.Refresh(t.Context()))
		} else {
			fatal.If(t, c.Guest.Renew(t.Context(), name))
		}
		fatal.If(t, c.ServeNetwork(network))
		c.run("kill -0 " + daemon + "; while kill -0 " + attached + "; do sleep 0.05; done")
		want := strings.Join([]string{sums, name, name, strings.ReplaceAll(hosts, parent, name), "served"}, "\n")
		if got := c.run(sumFiles + "; hostname; cat /etc/hostname /etc/hosts; wget -qO- http://" + address); got != want {
			t.Errorf("generation %d has\n%s\nwant\n%s", generation+1, got, want)
		}
		if kept := c.run("cat /etc/machine-id") == id; kept != (name == parent) {
			t.Errorf("generation %d kept its machine id: %v", generation+1, kept)
		}
	}
}

// keepBusy sends random bytes through an echo until the function that it returns is called.
func keepBusy(t *testing.T, in io.Writer, out io.Reader) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() {
		sent, got := make([]byte, 100_000), make([]byte, 100_000)
		for last := false; !last; {
			last = ctx.Err() != nil
			_, _ = rand.Read(sent)
			go in.Write(bytes.Clone(sent)) //nolint:errcheck // the reader sees it
			if _, err := io.ReadFull(out, got); err != nil || !bytes.Equal(got, sent) {
				result <- errors.Join(errors.New("the echo differs"), err)
				return
			}
		}
		result <- nil
	}()
	return func() {
		cancel()
		fatal.If(t, <-result)
	}
}

func testStreams(t *testing.T, driver vmm.Driver, bundle snapshotfmt.Bundle) {
	c := start(t, driver, bundle)
	go func() {
		if err := c.Channel().Wait(); t.Context().Err() == nil {
			t.Errorf("the channel ended: %v", err)
		}
	}()
	_, keys, screen := c.attach(&guest.Terminal{})
	_, stdin, stdout := c.attach(nil)
	c.run("nc -ll -p 7 -e cat >/dev/null 2>&1 &")
	conn, err := c.Guest.DialStream(t.Context(), 7)
	for ; errors.Is(err, unix.ECONNREFUSED); conn, err = c.Guest.DialStream(t.Context(), 7) {
		time.Sleep(10 * time.Millisecond)
	}
	fatal.If(t, err)
	stopCommand, stopConnection := keepBusy(t, stdin, stdout), keepBusy(t, conn, conn)
	for range 3 {
		bundle, _ = c.capture()
	}

	frozen, err := c.Freeze(t.Context())
	fatal.If(t, err)
	answered := make(chan error)
	go func() { answered <- c.Guest.Refresh(t.Context()) }()
	select {
	case err := <-answered:
		t.Fatalf("a request of a frozen guest gave %v", err)
	case <-time.After(50 * time.Millisecond):
	}
	fatal.If(t, frozen.Thaw(t.Context())) // with no Save
	fatal.If(t, <-answered)

	stopCommand()
	stopConnection()
	var echo string
	fmt.Fprintln(keys, "typed")
	if _, err := fmt.Fscanln(screen, &echo); err != nil || echo != "typed" {
		t.Errorf("the terminal shows %q, %v", echo, err)
	}
	if got := start(t, driver, bundle).run("echo alive"); got != "alive" {
		t.Errorf("the clone of a busy guest said %q", got)
	}
}

func testFailures(t *testing.T, driver vmm.Driver, bundle snapshotfmt.Bundle) {
	dir := t.TempDir()
	ownDisk := unix.Mount("tmpfs", dir, "tmpfs", 0, "size=160m") == nil
	if ownDisk {
		t.Cleanup(func() { fatal.If(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	}
	c := restore(t, driver, bundle, dir)
	fatal.If(t, c.Guest.Renew(t.Context(), c.spec.ID))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	save := func(ctx context.Context, pages, state string) error {
		c.run(writeFiles)
		frozen, err := c.Freeze(t.Context())
		fatal.If(t, err)
		err = frozen.Save(ctx, pages, state)
		fatal.If(t, frozen.Thaw(ctx))
		if left, _ := filepath.Glob(filepath.Join(dir, "*.pages")); err != nil && len(left) > 0 {
			t.Errorf("a failed Save left %v", left)
		}
		return err
	}

	// The first is never completed, and its caller deletes it.
	pages, state := c.newFiles()
	fatal.If(t, errors.Join(save(t.Context(), pages, state), os.Remove(pages), os.Remove(state)))
	if err := save(cancelled, pages, state); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled Save gave %v", err)
	}
	if err := save(t.Context(), pages, filepath.Join(dir, "missing", "state")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a Save to nowhere gave %v", err)
	}
	if err := save(t.Context(), pages, bundle.VMState); !errors.Is(err, os.ErrExist) {
		t.Errorf("a Save over the template gave %v", err)
	}
	for _, room := range []int64{0, 256 << 10} { // for nothing, and for the state alone
		if !ownDisk {
			t.Log("only root can test a full disk")
			break
		}
		var fs unix.Statfs_t
		ballast, err := os.Create(filepath.Join(dir, "ballast"))
		fatal.If(t, errors.Join(err, unix.Statfs(dir, &fs)))
		fatal.If(t, errors.Join(unix.Fallocate(int(ballast.Fd()), 0, 0, int64(fs.Bavail)*fs.Bsize-room), ballast.Close()))
		if err := save(t.Context(), pages, state); !errors.Is(err, unix.ENOSPC) {
			t.Errorf("a Save with room for %d bytes gave %v", room, err)
		}
		fatal.If(t, os.Remove(ballast.Name()))
	}
	// Some of these give up after the agent has been asked.
	for wait := time.Duration(0); wait < 2*time.Millisecond; wait += 400 * time.Microsecond {
		ctx, cancel := context.WithTimeout(t.Context(), wait)
		if frozen, err := c.Freeze(ctx); err == nil {
			fatal.If(t, frozen.Thaw(ctx))
		}
		cancel()
	}

	sums := c.run(writeFiles + sumFiles)
	bundle, _ = c.capture()
	if got := start(t, driver, bundle).run(sumFiles); got != sums {
		t.Errorf("the next capture has\n%s\nwant\n%s", got, sums)
	}
}

func testSecrets(t *testing.T, driver vmm.Driver, bundle snapshotfmt.Bundle) {
	c := start(t, driver, bundle)
	put := func(name string, repeats int) string {
		value := rand.Text()
		file := wire.File{Path: wire.SecretsDir + "/" + name, Data: bytes.Repeat([]byte(value), repeats), Mode: 0o400}
		fatal.If(t, c.Guest.Prepare(t.Context(), wire.Prepare{Files: []wire.File{file}}))
		return value
	}
	// A program that opened a secret before its renewal still reads it afterwards.
	opened := put("opened", 1)
	reader := c.run("exec 3<" + wire.SecretsDir + "/opened; sleep 1000 >/dev/null 2>&1 & echo $!")
	unread := []string{put("opened", 1), put("a", 1), put("a", 3), put("large", 10_000), put("a", 1), put("b", 1)}
	fatal.If(t, c.Guest.Prepare(t.Context(), wire.Prepare{Remove: []string{
		wire.SecretsDir + "/a", wire.SecretsDir + "/b", wire.SecretsDir + "/large", wire.SecretsDir + "/opened",
	}}))
	bundle, pages := c.capture()

	var captured []byte
	for _, path := range []string{pages, bundle.VMState} {
		f, err := os.Open(path)
		fatal.If(t, err)
		defer f.Close()
		for r, err := range sparse.Data(f) {
			fatal.If(t, err)
			data, err := io.ReadAll(io.NewSectionReader(f, r.Offset, r.Length))
			fatal.If(t, err)
			captured = append(captured, data...)
		}
	}
	for i, value := range unread {
		if bytes.Contains(captured, []byte(value[:8])) || bytes.Contains(captured, []byte(value[len(value)-8:])) {
			t.Errorf("secret %d is in the capture", i)
		}
	}
	if !bytes.Contains(captured, []byte(opened)) || c.run("cat /proc/"+reader+"/fd/3") != opened {
		t.Error("a secret was wiped that a program has open")
	}
	if value := put("a", 1); c.run("cat "+wire.SecretsDir+"/a") != value {
		t.Error("a secret cannot be put back")
	}
}

// testConfined captures as on a kernel with no PAGEMAP_SCAN, whose Yama keeps the VMM's memory closed.
func testConfined(t *testing.T, driver vmm.Driver, bundle snapshotfmt.Bundle) {
	c := start(t, driver, bundle)
	sums := c.run(writeFiles + sumFiles)
	t.Run("Capture", func(t *testing.T) {
		runtime.LockOSThread() // the filter ends with the thread, and that with this test
		const load, equal, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
		filter := []unix.SockFilter{
			{Code: load},
			{Code: equal, K: unix.SYS_PROCESS_VM_READV, Jf: 1}, {Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
			{Code: equal, K: unix.SYS_IOCTL, Jf: 1}, {Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOTTY)},
			{Code: answer, K: unix.SECCOMP_RET_ALLOW},
		}
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		fatal.If(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
			t.Fatal(errno)
		}
		bundle, _ = c.capture()
	})
	if got := start(t, driver, bundle).run(sumFiles); got != sums {
		t.Errorf("the clone has\n%s\nwant\n%s", got, sums)
	}
}

func testOldAgent(t *testing.T, driver vmm.Driver, bundle snapshotfmt.Bundle) {
	bundle.Config = new(*bundle.Config)
	bundle.Config.Agent.Capabilities = []string{"renew", "exec"}
	if _, err := start(t, driver, bundle).Freeze(t.Context()); !errors.Is(err, machine.ErrCannotHold) {
		t.Errorf("got %v", err)
	}
}
