package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/host/client"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// sandboxAPI is what host.Sandbox and client.Sandbox both do.
type sandboxAPI interface {
	Exec(context.Context, host.Command) (host.Exit, error)
	Spawn(context.Context, host.Command) (int, error)
	Processes(context.Context) ([]host.Process, error)
	Attach(context.Context, int, host.Attachment) (host.Exit, error)
	Control(context.Context, int, host.Control) error
	Usage(context.Context) (host.Usage, error)
	Stat(context.Context, string, host.Access) (host.FileInfo, error)
	List(context.Context, string, int, host.Access) ([]host.FileInfo, error)
	Mkdir(context.Context, string, fs.FileMode, host.Access) (host.FileInfo, error)
	Move(context.Context, string, string, host.Access) (host.FileInfo, error)
	Remove(context.Context, string, bool, host.Access) error
	ReadTo(context.Context, string, io.Writer, host.ReadOptions) error
	WriteFrom(context.Context, string, io.Reader, host.WriteOptions) (host.FileInfo, error)
	Watch(context.Context, string, host.WatchOptions) (host.Watcher, error)
}

func TestProcessesAndFiles(t *testing.T) {
	t.Parallel()
	n, ref := newNode(t), busybox.ref(t)
	claimed := n.serve(ref, 1).claim(ref, host.StartOptions{})
	for name, s := range map[string]sandboxAPI{"daemon": claimed, "host": must1(n.host().Sandbox(claimed.ID()))(t)} {
		t.Run(name+" processes", func(t *testing.T) { testProcesses(t, s) })
		t.Run(name+" paths", func(t *testing.T) { testPaths(t, s) })
		t.Run(name+" watch", func(t *testing.T) { testWatch(t, s) })
	}
	t.Run("commands for processes", func(t *testing.T) { testProcessCommands(t, n.in(t), claimed.ID()) })
	t.Run("commands for files", func(t *testing.T) { testFileCommands(t, n.in(t), claimed.ID()) })
	t.Run("in a fork", func(t *testing.T) { testProcessesInAFork(t, n.in(t), claimed) })
	t.Run("a file past 64 MiB", func(t *testing.T) { testLargeFile(t, n.in(t), claimed) })
	t.Run("a kill for lack of memory", func(t *testing.T) { testMemoryBlame(t, n.in(t), claimed.ID()) })
}

func script(text string) host.Command { return host.Command{Argv: []string{"sh", "-ec", text}} }

func runScript(t *testing.T, s sandboxAPI, text string) string {
	t.Helper()
	var out strings.Builder
	cmd := script(text)
	cmd.Stdout, cmd.Stderr = &out, &out
	if exit, err := s.Exec(t.Context(), cmd); err != nil || exit.Code != 0 {
		t.Fatalf("%s: %+v, %v\n%s", text, exit, err, &out)
	}
	return strings.TrimSpace(out.String())
}

// replay returns all that a process wrote, and how it ended.
func replay(t *testing.T, s sandboxAPI, pid int) (string, host.Exit) {
	t.Helper()
	var stdout, stderr strings.Builder
	exit := must1(s.Attach(t.Context(), pid, host.Attachment{Replay: true, Stdout: &stdout, Stderr: &stderr}))(t)
	return stdout.String() + "|" + stderr.String(), exit
}

func awaitOutput(t *testing.T, s sandboxAPI, pid int, want string) (kept string) {
	t.Helper()
	eventually(t, "a process has written "+want, func() bool {
		var out strings.Builder
		must1(s.Attach(t.Context(), pid, host.Attachment{Replay: true, NoFollow: true, Stdout: &out}))(t)
		kept = out.String()
		return strings.Contains(kept, want)
	})
	return kept
}

func testProcesses(t *testing.T, s sandboxAPI) {
	ctx := t.Context()
	t.Run("input and output by pid", func(t *testing.T) {
		cmd := script("echo $$; echo oops >&2; wc -c; exit 3")
		cmd.OpenStdin, cmd.Tag, cmd.Env = true, "job", []string{"A=b"}
		pid := must1(s.Spawn(ctx, cmd))(t)
		table := must1(s.Processes(ctx))(t)
		p := table[len(table)-1]
		assertEqual(t, "its row", fmt.Sprintln(p.PID, p.Tag, p.User, p.Workdir, p.Detached, p.Exit, slices.Contains(p.Env, "A=b")), fmt.Sprintln(pid, "job user /home/user true <nil> true"))
		assertEqual(t, "the first row", fmt.Sprintln(table[0].Start, table[0].Argv[0]), "true httpd\n")
		fatal.If(t, s.Control(ctx, pid, host.Control{Input: make([]byte, 200_000), EndInput: true}))
		for range 2 { // the second time, it has ended
			output, exit := replay(t, s, pid)
			assertEqual(t, "output", output, fmt.Sprintf("%d\n200000\n|oops\n", pid))
			assertEqual(t, "exit", exit, host.Exit{Code: 3})
		}
		assertIs(t, s.Control(ctx, pid, host.Control{Signal: syscall.SIGTERM}), host.ErrNoProcess)
	})
	t.Run("all is streamed, and the end is kept", func(t *testing.T) {
		var all strings.Builder
		var pid int
		cmd := script("seq 60000")
		cmd.Detach, cmd.Stdout, cmd.Started = true, &all, func(p int) { pid = p }
		must1(s.Exec(ctx, cmd))(t)
		assertEqual(t, "lines", strings.Count(all.String(), "\n"), 60000)
		kept, _ := replay(t, s, pid)
		assertEqual(t, "the last 256 KiB are kept", kept == all.String()[all.Len()-256<<10:]+"|", true)
	})
	t.Run("it outlives those who follow it, and so does its input", func(t *testing.T) {
		var pid int
		brief, leave := context.WithCancel(ctx)
		idle, _ := io.Pipe()
		cmd := script("echo early; cat")
		cmd.Detach, cmd.Stdin, cmd.Stdout, cmd.Started = true, idle, writerFunc(leave), func(p int) { pid = p }
		_, err := s.Exec(brief, cmd)
		assertIs(t, err, context.Canceled)
		var out strings.Builder
		must1(s.Attach(ctx, pid, host.Attachment{Stdin: strings.NewReader("late"), Stdout: &out}))(t)
		assertEqual(t, "without replay", out.String(), "late")
	})
	t.Run("a terminal", func(t *testing.T) {
		cmd := script("read x; stty size")
		cmd.Terminal = &host.Terminal{Size: host.WindowSize{Rows: 10, Cols: 20}}
		pid := must1(s.Spawn(ctx, cmd))(t)
		fatal.If(t, s.Control(ctx, pid, host.Control{Resize: host.WindowSize{Rows: 33, Cols: 99}, Input: []byte("go\n")}))
		output, _ := replay(t, s, pid)
		assertEqual(t, "output", output, "go\r\n33 99\r\n|")
	})
	t.Run("signals and timeouts", func(t *testing.T) {
		for _, group := range []bool{false, true} {
			pid := must1(s.Spawn(ctx, script("sleep 999 >/dev/null 2>&1 & echo $!; wait")))(t)
			child := strings.TrimSpace(awaitOutput(t, s, pid, "\n"))
			fatal.If(t, s.Control(ctx, pid, host.Control{Signal: syscall.SIGUSR1, Group: group}))
			_, exit := replay(t, s, pid)
			assertEqual(t, "exit", exit, host.Exit{Code: 138, Signal: 10})
			if !group {
				runScript(t, s, "kill "+child)
			}
			runScript(t, s, "while [ -e /proc/"+child+" ]; do sleep 0.1; done")
		}
		cmd := script("sleep 998 & wait")
		cmd.Timeout = 300 * time.Millisecond
		_, exit := replay(t, s, must1(s.Spawn(ctx, cmd))(t))
		assertEqual(t, "exit", exit, host.Exit{Code: 137, Signal: 9, TimedOut: true})
		runScript(t, s, "while pidof sleep; do usleep 100000; done")
	})
	t.Run("mistakes", func(t *testing.T) {
		for want, cmd := range map[string]host.Command{
			"/absent":            {Argv: []string{"true"}, Workdir: "/absent", ExistingWorkdir: true},
			"is not a directory": {Argv: []string{"true"}, Workdir: "/tmp/baked"},
			`group "ghosts"`:     {Argv: []string{"true"}, User: "root:ghosts"},
			"NUL":                {Argv: []string{"true", "\x00"}},
			"no streams":         {Argv: []string{"true"}, Stdout: io.Discard},
		} {
			_, err := s.Spawn(ctx, cmd)
			assertIs(t, err, host.ErrInvalidOption)
			assertContains(t, fmt.Sprint(err), want)
		}
		_, err := s.Spawn(ctx, host.Command{Argv: []string{"nothing"}})
		assertIs(t, err, fs.ErrNotExist)
		_, err = s.Attach(ctx, 1, host.Attachment{})
		assertIs(t, err, host.ErrNoProcess)
		start := must1(s.Processes(ctx))(t)[0].PID
		assertIs(t, s.Control(ctx, start, host.Control{Input: []byte("x")}), host.ErrInvalidOption)
		assertIs(t, s.Control(ctx, start, host.Control{Signal: 99}), host.ErrInvalidOption)
	})
	t.Run("usage", func(t *testing.T) {
		before := must1(s.Usage(ctx))(t)
		runScript(t, s, "dd if=/dev/zero of=ballast bs=1M count=4; sync")
		u := must1(s.Usage(ctx))(t)
		fatal.If(t, s.Remove(ctx, "ballast", false, host.Access{}))
		if u.CPUs != 1 || u.CPUBusy <= 0 || u.Memory > 192<<20 || u.MemoryAvailable <= 0 || u.MemoryAvailable > u.Memory || u.Disk > 256<<20 || u.DiskUsed-before.DiskUsed < 4<<20 {
			t.Errorf("%+v, and before 4 MiB were written, %+v", u, before)
		}
	})
}

func testProcessCommands(t *testing.T, n *node, id string) {
	pid := strings.TrimSpace(n.ok("sbxpull", "exec", "-d", "-i", "--tag", "two\nlines", id, "--", "sh", "-c", "echo $$; cat; exit 5").stdout)
	assertContains(t, strings.Join(strings.Fields(n.ok("sbxpull", "top", id).stdout), " "),
		"user start - running httpd -f", pid+` user detached "two\nlines" running sh -c echo $$; cat`)

	follower := n.command("sbxpull", "attach", id, pid)
	output := must1(follower.StdoutPipe())(t)
	fatal.If(t, follower.Start())
	assertEqual(t, "the kept output", must1(bufio.NewReader(output).ReadString('\n'))(t), pid+"\n")
	fatal.If(t, follower.Process.Signal(syscall.SIGINT))
	_ = follower.Wait()

	feeder := n.command("sbxpull", "attach", "-i", id, pid)
	feeder.Stdin = strings.NewReader("typed")
	assertEqual(t, "attach -i", n.finish(feeder), result{stdout: pid + "\ntyped", code: 5})

	pid = strings.TrimSpace(n.ok("sbxpull", "exec", "-d", id, "--", "sleep", "999").stdout)
	assertEqual(t, "a bad signal", n.fails("is not a signal", "sbxpull", "kill", id, pid, "-s", "NOPE").code, 2)
	n.ok("sbxpull", "kill", id, pid, "-s", "hup")
	assertEqual(t, "status", n.try("sbxpull", "attach", id, pid).code, 129)
	n.fails("has ended", "sbxpull", "kill", id, pid)
	assertEqual(t, "no such pid", n.fails("no such process", "sbxpull", "attach", id, "99999").code, 125)
	assertEqual(t, "not found", n.fails("PATH", "sbxpull", "exec", "-d", id, "--", "nothing").code, 127)
	assertEqual(t, "too slow", n.fails("timed out", "sbxpull", "exec", "--timeout", "200ms", id, "--", "sleep", "999").code, 124)
	n.ok("sbxpull", "exec", "--timeout", "1h", id, "--", "true")
}

func testProcessesInAFork(t *testing.T, n *node, source *client.Sandbox) {
	detached := script("echo before; cat")
	detached.OpenStdin = true
	pid := must1(source.Spawn(t.Context(), detached))(t)
	awaitOutput(t, source, pid, "before")
	started, ended := make(chan int, 1), make(chan host.Exit, 1)
	go func() {
		exit, _ := source.Exec(t.Context(), host.Command{Argv: []string{"sleep", "777"}, Started: func(pid int) { started <- pid }})
		close(started)
		ended <- exit
	}()
	attached := <-started

	fork := must1(n.host().Sandbox(strings.TrimSpace(n.ok("sbxpull", "fork", source.ID()).stdout)))(t)
	eventually(t, "the attached command has died in the fork", func() bool {
		_, err := fork.Stat(t.Context(), fmt.Sprint("/proc/", attached), host.Access{})
		return errors.Is(err, fs.ErrNotExist)
	})
	for name, s := range map[string]sandboxAPI{"fork": fork, "source": source} {
		fatal.If(t, s.Control(t.Context(), pid, host.Control{Input: []byte(name), EndInput: true}))
		output, _ := replay(t, s, pid)
		assertEqual(t, "the detached command's output", output, "before\n"+name+"|")
	}
	fatal.If(t, source.Control(t.Context(), attached, host.Control{Signal: syscall.SIGTERM}))
	assertEqual(t, "the attached command in the source", <-ended, host.Exit{Code: 143, Signal: 15})
}

func testMemoryBlame(t *testing.T, n *node, id string) {
	skipInLab(t, "touching all of a guest's memory takes minutes")
	const hog = "tail /dev/zero"
	spawn := func(text string) string {
		return strings.TrimSpace(n.ok("sbxpull", "exec", "-d", id, "--", "sh", "-c", text).stdout)
	}
	bystander := spawn("until [ -e /tmp/over ]; do sleep 0.5; done; exit 1")
	guilty := spawn(hog + "; touch /tmp/over; until [ -e /tmp/go ]; do sleep 0.2; done; exit 2")
	assertEqual(t, "a command that ran meanwhile", n.try("sbxpull", "attach", id, bystander), result{code: 1})
	assertEqual(t, "the next command", n.try("sbxpull", "exec", id, "--", "false"), result{code: 1})
	assertContains(t, n.ok("sbxpull", "top", id).stdout, "running (tail ran out of memory)")
	n.sh(id, "touch /tmp/go")
	n.fails("out of memory, and killed tail", "sbxpull", "attach", id, guilty)
}
