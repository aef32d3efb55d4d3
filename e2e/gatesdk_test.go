package e2e

import (
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"
)

func TestGatewayWithTheSDKs(t *testing.T) {
	t.Parallel()
	sdks(t)
	echo := newLoopbackServer(t, "http", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, "got ", r.Header.Get("X-Token")) }))
	second, closed := newGreeter(t), newGreeter(t)
	g := newNode(t).gateway(sharing(t, baseTemplate.ref(t), busybox.ref(t)), "--allow", echo.entry, "--allow", second.entry)
	g.python("sandboxes.py", "ECHO="+echo.entry, "SECOND="+second.entry, "CLOSED="+closed.entry)
	g.typescript("sandboxes.mts")
	assertEqual(t, "connections to the server beyond the operator's --allow", closed.connections.Load(), 0)
	assertEqual(t, "sandboxes that are left", g.n.id("ps", "-aq", "--filter", "state=running", "--filter", "state=paused"), "")
}

func TestCodeInterpreter(t *testing.T) {
	t.Parallel()
	skipInLab(t, "importing pandas takes too long there")
	sdks(t)
	image, err := exec.Command("../scripts/interpreter-image", "--cached").Output()
	if err != nil {
		t.Skip("there is no interpreter image: run scripts/interpreter-image, as `make test` does")
	}
	n := newNode(t)
	n.build("../templates/code-interpreter-v1", "--from", strings.TrimSpace(string(image)))
	n.gateway().python("interpreter.py")
}
