package e2e

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/sbxkit/sbxkit/internal/base/printable"
)

// console is a tool running on a real terminal.
type console struct {
	t      *testing.T
	master *os.File
	screen *printable.Tail
	wait   func() int
}

func (n *node) onTerminal(tool string, args ...string) *console {
	n.t.Helper()
	cmd := n.command(tool, args...)
	master, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 100})
	if err != nil {
		n.t.Fatal(err)
	}
	c := &console{t: n.t, master: master, screen: new(printable.Tail), wait: func() int {
		_ = cmd.Wait() // the status is the result
		return cmd.ProcessState.ExitCode()
	}}
	go io.Copy(c.screen, master) //nolint:errcheck // it ends with the terminal
	n.t.Cleanup(func() {
		if _ = master.Close(); n.t.Failed() {
			n.t.Logf("the screen:\n%s", c.screen.Lines(50))
		}
	})
	return c
}

// expect types keys, and waits for want to appear.
func (c *console) expect(keys, want string) {
	c.t.Helper()
	if _, err := c.master.WriteString(keys); err != nil {
		c.t.Fatal(err)
	}
	eventually(c.t, "the screen shows "+want, func() bool { return strings.Contains(c.screen.String(), want) })
}

func TestInteractiveShell(t *testing.T) {
	t.Parallel()
	c := newNode(t).onTerminal("sbxpull", "run", "-it", busybox.ref(t))
	c.expect("", "$ ")
	c.expect("stty size; test -O $(tty) && echo own-$((1+1))\r", "own-2")
	assertContains(t, c.screen.String(), "30 100")
	if err := pty.Setsize(c.master, &pty.Winsize{Rows: 41, Cols: 123}); err != nil {
		t.Fatal(err)
	}
	c.expect("until stty size | grep '^41'; do sleep 0.2; done\r", "41 123")
	c.expect("sh -c 'echo sleeping-$((2+2)); exec sleep 999'\r", "sleeping-4")
	c.expect("\x03", "^C")
	c.expect("echo status-$?\r", "status-130")
	c.expect("exit 5\r", "exit 5")
	assertEqual(t, "status", c.wait(), 5)
}

func TestTerminalToolbox(t *testing.T) {
	t.Parallel()
	c := newNode(t).onTerminal("sbxpull", "run", "-it", terminalTemplate.ref(t), "--", "tmux", "new", "-s", "work")
	c.expect("", "[work]")
	c.expect("python3 -c 'print(6*7, \"from\", __name__)'\r", "42 from __main__")
	c.expect("exit\r", "[exited]")
	assertEqual(t, "status", c.wait(), 0)
}
