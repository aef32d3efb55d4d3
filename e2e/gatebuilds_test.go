package e2e

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry/image"
)

// bearer sends a key with each request.
type bearer string

func (b bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(b))
	return http.DefaultTransport.RoundTrip(r)
}

func TestGatewayBuildsAndMCP(t *testing.T) {
	sdks(t)
	skipInLab(t, "its builds boot several guests")
	n, open, closed := newNode(t), newGreeter(t), newGreeter(t)
	private := testserver.Registry(t, testserver.RegistryOptions{Password: "hunter22"})
	// The operator is logged in to the registry too, which must be of no use to a caller.
	login := testserver.User + ":hunter22"
	t.Setenv("DOCKER_CONFIG", writeTree(t, map[string]string{
		"config.json": fmt.Sprintf(`{"auths": {%q: {"auth": %[3]q}, %[2]q: {"auth": %[3]q}}}`, private.Host, hostEntry(private.Host), base64.StdEncoding.EncodeToString([]byte(login))),
	}))
	layout := testimage.Busybox(t, testimage.Options{Env: []string{"PATH=/bin"}, Files: map[string]string{"etc/passwd": "root:x:0:0::/root:/bin/sh\n", "etc/group": "root:x:0:\n"}})
	img := must1(image.Open(t.Context(), layout, image.Options{}))(t)
	triggers := dockerspec.DockerOCIImageConfigExt{OnBuild: []string{"COPY --from=" + layout + " /etc/passwd /taken"}}
	img = must1(img.WithSettings(dockerspec.DockerOCIImageConfig{ImageConfig: img.Config.Config, DockerOCIImageConfigExt: triggers}))(t)
	must1(image.Write(t.Context(), private.Ref("image:1"), img))(t)

	g := n.gateway("--allow", open.entry, "--allow", hostEntry(private.Host))
	mine, other := g.key, g.addKey("other", "--max-stored", "64KiB")
	g.python("builds.py", "IMAGE="+hostEntry(private.Host)+"/image:1", "LOGIN="+login, "OPEN="+open.entry, "CLOSED="+closed.entry, "LAYOUT="+layout, "OTHER_KEY="+other, "SBX_HOME="+n.home)
	assertEqual(t, "connections to the server that is not allowed", closed.connections.Load(), 0)

	c := connectMCP(t, &mcp.StreamableClientTransport{Endpoint: g.url + "/mcp?template=child", HTTPClient: &http.Client{Transport: bearer(mine)}})
	assertEqual(t, "what the steps made", c.sh("", `id -un; cat /tmp/started child lib/* /srv/texts/app/lib/* /fetched; echo; echo "$TEXT"; script
		readlink link; stat -c '%U %a' lib /opt/bin/script; ls /taken`), "user\nuser\n/srv/app\ndeep\ndeep\nhello\ntwo \"quoted\"\nlines \\\nscript\n/etc/passwd\nuser 755\nroot 755")
	assertContains(t, c.call("expose_port", arguments{"port": 8080}).URL, "http://8080-", ".localhost:")

	var upload struct{ URL string }
	var build struct{ BuildID string }
	answer := func(text string, into any) { fatal.If(t, json.Unmarshal([]byte(text[4:]), into)) }
	answer(g.as(other, "GET /templates/x/files/"+strings.Repeat("0", 64), ""), &upload)
	answer(g.as(mine, "POST /v3/templates", `{"name": "x"}`), &build)
	builds, put := "/templates/x/builds/"+build.BuildID, "PUT "+strings.TrimPrefix(upload.URL, g.url)
	for _, c := range []struct{ got, want string }{
		{g.ask("DELETE /mcp", "", "X-API-Key", other, "Mcp-Session-Id", c.ID()), "404"},
		{g.ask("DELETE /mcp", "", "Mcp-Session-Id", c.ID()), "401"},
		{g.as(other, "GET "+builds+"/status", ""), "404"},
		{g.as(other, "POST /v2"+builds, `{"fromTemplate": "app"}`), "404"},
		{g.as(other, "POST /templates/tags", `{"target": "app", "tags": ["x"]}`), "404"},
		{g.as(other, "DELETE /templates/tags", `{"name": "app", "tags": ["default"]}`), "404"},
		{g.as(other, "GET /templates/app/tags", ""), "404"},
		{g.as(mine, "GET /templates/x/files/..%2F..%2Fx", ""), "400"},
		{g.as(mine, "POST /v2"+builds, `{"fromTemplate": "`+busybox.ref(t)+`"}`), "404"},
		{g.as(mine, "POST /v3/templates", `{"name": "x", "memoryMB": 9007199254740992}`), "400"},
		{g.ask(strings.Replace(put, "/000", "/100", 1), "x"), "401"},
		{g.ask(put, strings.Repeat("x", 64<<10)), "429"},
		{g.ask(put, "x"), "200"},
	} {
		if !strings.HasPrefix(c.got, c.want) {
			t.Errorf("got %s, want %s", c.got, c.want)
		}
	}
	n.ok("sbxgate", "key", "rm", "other")
	assertContains(t, g.ask(put, "x"), "401")

	c.leaveDuringACommand(func() {
		assertContains(t, g.ask("DELETE /mcp", "", "X-API-Key", mine, "Mcp-Session-Id", c.ID()), "204")
	})
	assertEqual(t, "sandboxes of a client that has gone", n.id("ps", "-aq"), "")
	n.assertNoBuilds()
}
