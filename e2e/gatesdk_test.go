package e2e

import (
	"fmt"
	"net/http"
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
