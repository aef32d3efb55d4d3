package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

type mcpClient struct {
	*mcp.ClientSession
	t *testing.T
}

// toolResult has the fields of every tool's.
type toolResult struct {
	Stdout, Stderr, Note, Content, URL, Snapshot string
	Code                                         int `json:"exit_code"`
	PID                                          int
	Base64                                       bool
	Sandboxes                                    []string
	Entries                                      []struct{ Path, Type string }
}

type arguments = map[string]any

func connectMCP(t *testing.T, transport mcp.Transport) mcpClient {
	t.Helper()
	session := must1(mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil))(t)
	t.Cleanup(func() { session.Close() })
	return mcpClient{session, t}
}

func (c mcpClient) try(tool string, args arguments) (text string, failed bool) {
	c.t.Helper()
	result := must1(c.CallTool(c.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: args}))(c.t)
	return result.Content[0].(*mcp.TextContent).Text, result.IsError
}

func (c mcpClient) call(tool string, args arguments) (result toolResult) {
	c.t.Helper()
	text, failed := c.try(tool, args)
	if failed {
		c.t.Fatalf("%s %v: %s", tool, args, text)
	}
	fatal.If(c.t, json.Unmarshal([]byte(text), &result))
	return result
}

func (c mcpClient) fails(want, tool string, args arguments) {
	c.t.Helper()
	if text, failed := c.try(tool, args); !failed || !strings.Contains(text, want) {
		c.t.Errorf("%s %v: got %q, want a failure that says %q", tool, args, text, want)
	}
}

func (c mcpClient) sh(sandbox, command string) string {
	c.t.Helper()
	return strings.TrimSpace(c.call("run_command", arguments{"sandbox": sandbox, "command": command}).Stdout)
}

// leaveDuringACommand closes the client while a call is under way.
func (c mcpClient) leaveDuringACommand(leave func()) {
	go c.CallTool(c.t.Context(), &mcp.CallToolParams{Name: "run_command", Arguments: arguments{"command": ">began; sleep 3000", "timeout_seconds": 3000}}) //nolint:errcheck // it is cut short
	eventually(c.t, "the command runs", func() bool { return c.sh("", "ls began") != "" })
	leave()
}

func TestMCPOnStdio(t *testing.T) {
	t.Parallel()
	n, ref, allowed := newNode(t), busybox.ref(t), newGreeter(t)
	n.fails("nothing", "sbxgate", "mcp", "--template", "nothing")
	server := n.command("sbxgate", "mcp", "--template", ref, "--allow", allowed.entry, "--max-sandboxes", "3")
	c := connectMCP(t, &mcp.CommandTransport{Command: server, TerminateDuration: patience})

	got := c.call("run_command", arguments{"command": "cat; echo $A >&2; wget -qO- " + allowed.url + "; exit 3", "stdin": "in ", "env": arguments{"A": "b"}})
	assertEqual(t, "a command", fmt.Sprint(got.Stdout, got.Stderr, got.Code), "in hellob\n3")
	assertContains(t, c.sh("", "seq 100000"), "1\n2\n", "bytes were cut here", "\n100000")
	assertContains(t, c.call("run_command", arguments{"command": "sleep 60", "timeout_seconds": 1}).Note, "killed after 1s")

	c.call("write_file", arguments{"path": "site/index.html", "content": "x" + strings.Repeat("é", 40000)})
	c.call("write_file", arguments{"path": "site/binary", "content": "/wA=", "base64": true})
	first := c.call("read_file", arguments{"path": "site/index.html"})
	assertContains(t, first.Note, "offset 65535")
	assertEqual(t, "a file in parts", first.Content+c.call("read_file", arguments{"path": "site/index.html", "offset": 65535}).Content, "x"+strings.Repeat("é", 40000))
	assertEqual(t, "a binary file", c.call("read_file", arguments{"path": "site/binary"}).Content, "/wA=")
	assertContains(t, fmt.Sprint(c.call("list_files", arguments{"depth": 2}).Entries), "{/home/user/site dir}", "{/home/user/site/binary file}")
	c.fails("no such file", "read_file", arguments{"path": "missing"})
	c.fails("command", "run_command", arguments{})

	pid := c.call("run_command", arguments{"command": "httpd -f -p 9090 -h /srv", "background": true}).PID
	url := c.call("expose_port", arguments{"port": 9090}).URL
	eventually(t, "the port answers", func() bool {
		reply, err := http.Get(url)
		if err != nil {
			return false
		}
		defer reply.Body.Close()
		return string(must1(io.ReadAll(reply.Body))(t)) == "served\n"
	})

	saved, fork := c.call("snapshot", arguments{}).Snapshot, c.call("fork", arguments{}).Sandboxes[0]
	c.sh("", "rm -r site")
	restored, look := c.call("create_sandbox", arguments{"snapshot": saved}).Sandboxes[0], fmt.Sprint("kill -0 ", pid, " && ls site/b*")
	assertEqual(t, "the fork and the snapshot", c.sh(fork, look)+" "+c.sh(restored, look), "site/binary site/binary")
	c.fails("limit is 3", "fork", arguments{})
	c.fails("no snapshot", "create_sandbox", arguments{"snapshot": "busybox"})
	c.call("stop_sandbox", arguments{"sandbox": fork})
	c.fails("no sandbox", "list_files", arguments{"sandbox": fork})
	fatal.If(t, c.Close())
	assertEqual(t, "what is left", n.id("ps", "-aq"), "")
	assertEqual(t, "its snapshot is left", strings.Contains(n.ok("sbxbuild", "ls").stdout, saved), false)

	killed := n.command("sbxgate", "mcp", "--template", ref)
	connectMCP(t, &mcp.CommandTransport{Command: killed}).leaveDuringACommand(func() { fatal.If(t, killed.Process.Kill()) })
	eventually(t, "a killed server's sandbox has ended", func() bool { return n.id("ps", "-q") == "" })
}
