package gate

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/mcp"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
)

func (g *gateway) mountMCP() {
	server := &mcp.HTTP{Lost: 15 * time.Second, Idle: 30 * time.Minute, Config: mcp.Config{
		Service: g.service, Template: "base", Expose: g.portURL,
		Explain: func(err error) error {
			public := api.Public(context.Background(), err)
			if public.Code < http.StatusInternalServerError || public.Code == http.StatusNotImplemented {
				return public
			}
			g.Log.Warn("serving an MCP call", "error", err)
			return errors.New("the gateway failed: its log has the reason")
		},
	}}
	g.router.Keyed("/mcp", server.Serve)
}

func (g *gateway) portURL(_ context.Context, box service.Sandbox, port int) (mcp.Exposed, error) {
	scheme := "http"
	if g.https {
		scheme = "https"
	}
	exposed := mcp.Exposed{URL: fmt.Sprintf("%s://%d-%s.%s", scheme, port, box.ID, g.Domain)}
	if box.PrivatePorts {
		exposed.Headers = map[string]string{"E2B-Traffic-Access-Token": box.TrafficToken}
	}
	return exposed, nil
}
