package fleet

import (
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

func TestClaimsNeedNoAPIServer(t *testing.T) {
	r := newRig(t)
	r.node("a")
	f := r.front()
	first := f.create("")
	f.want(http.StatusCreated, "POST "+first.path()+"/snapshots", `{"name": "mine"}`)
	r.SetDown(true)
	for _, body := range []string{`{"timeout": 7200}`, `{"timeout": 7200, "templateID": "mine"}`} {
		box := f.create(body)
		f.write(box, "work")
		f.wantDisk(box, "work")
		equal(t, "the list", f.states(), "running running")
		f.want(http.StatusNoContent, "DELETE "+box.path(), "")
		f.want(http.StatusNotFound, "GET "+box.path(), "")
	}
}

func TestACreatePassesOverNodesThatAreFullOrDead(t *testing.T) {
	r := newRig(t)
	f := r.front()
	f.want(http.StatusNotFound, "POST /sandboxes", "")
	full := r.node("full")
	full.machine.edit(func() { full.machine.refusal = errNoRoom })
	r.node("dead").kill()
	f.want(http.StatusTooManyRequests, "POST /sandboxes", "")
	r.node("free")
	f.members.Suspect("free")
	for range 5 {
		if id := f.create("").SandboxID; !strings.HasSuffix(id, cluster.Tag("free")) || len(id) != 26+cluster.TagLength {
			t.Errorf("the id is %s", id)
		}
	}
}

func TestCallsThatSpanNodes(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	first := f.create("")
	f.want(http.StatusCreated, "POST "+first.path()+"/snapshots", `{"name": "mine"}`)
	a.machine.edit(func() { a.machine.refusal = errNoRoom })
	b := r.node("b")
	second := f.create(`{"timeout": 7200, "templateID": "mine"}`)
	equal(t, "the snapshot runs on the other node", b.Owns(b.machine.all()[0].info.Template), true)
	equal(t, "the first page", decode[[]box](f.want(http.StatusOK, "GET /v2/sandboxes?limit=1", ""))[0].SandboxID, second.SandboxID)
	equal(t, "the list", f.states(), "running running")
	equal(t, "samples", strings.Count(f.want(http.StatusOK, "GET /sandboxes/metrics?sandbox_ids=x,"+first.SandboxID+","+second.SandboxID, ""), "cpuCount"), 2)

	f.write(second, "work")
	sum := sha256.Sum256([]byte("f:read::" + second.EnvdAccessToken))
	signed := "GET /files?path=f&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	equal(t, "a signed URL's file", f.want(http.StatusOK, signed, ""), "work")
	f.want(http.StatusUnauthorized, signed+"x", "")

	fatal.Must(0, r.keys.SetLimits("test", func(l *tenant.Limits) { l.Sandboxes = 2 }))
	f.want(http.StatusTooManyRequests, "POST /sandboxes", "")
	f.want(http.StatusNoContent, "DELETE "+first.path(), "")
	f.create("")

	equal(t, "snapshots", strings.Count(f.want(http.StatusOK, "GET /snapshots", ""), "mine:default"), 1)
	f.want(http.StatusNoContent, "DELETE /templates/mine", "")
	f.want(http.StatusNotFound, "POST /sandboxes", `{"templateID": "mine"}`)
}

func TestBadCallsGetTheAnswersOfOneMachine(t *testing.T) {
	r := newRig(t)
	r.node("a")
	f := r.front()
	for _, id := range []string{"x", strings.Repeat("a", 34), strings.Repeat("a", 26) + cluster.Tag("a")} {
		f.want(http.StatusNotFound, "GET /sandboxes/"+id, "")
		status, _ := f.file(box{SandboxID: id}, http.MethodGet, nil)
		equal(t, "a read from "+id, status, http.StatusBadGateway)
	}
	f.want(http.StatusBadRequest, "POST /sandboxes", "{")
	f.want(http.StatusBadRequest, "POST /sandboxes", `{"timeout": -1}`)
	f.want(http.StatusNotFound, "POST /sandboxes", `{"templateID": "s3://bucket/name"}`)
	f.want(http.StatusNotImplemented, "POST "+askHeld, "{}")
	f.create("\ufeff" + `{"templateID": "BASE"}`)
	f.key = "wrong"
	f.want(http.StatusUnauthorized, "POST /sandboxes", "")
}

func TestANodeAnswersOnlyGateways(t *testing.T) {
	r := newRig(t)
	r.node("a")
	address := fatal.Must(r.Members.Read(t.Context(), "a")).Value.Address
	gateway, roots, err := identity(r.secrets[cluster.GatewayName])
	fatal.Must(0, err)
	node, _, err := identity(r.secrets[cluster.NodeName])
	fatal.Must(0, err)
	stranger, _ := testserver.TLSFor(t, cluster.GatewayName)
	for who, certificate := range map[string]tls.Certificate{"a gateway": gateway, "a node": node, "a stranger": stranger.Certificates[0], "nobody": {}} {
		client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{
			RootCAs: roots, ServerName: cluster.NodeName,
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
		}}}
		response, err := client.Post("https://"+address+askHeld, "", strings.NewReader("{}"))
		if err == nil {
			response.Body.Close()
		}
		equal(t, who+" is answered", err == nil, who == "a gateway")
	}
}

func TestATemplateThatNoNodeServesIsNoMatterOfRoom(t *testing.T) {
	r := newRig(t)
	fatal.Must(cluster.Join(t.Context(), r.Cluster, "a", func(m *cluster.Member) { m.Templates = map[string]cluster.Report{"base": {Reason: "Unsigned"}} }))
	if answer := r.front().want(http.StatusServiceUnavailable, "POST /sandboxes", ""); !strings.Contains(answer, "no node serves") {
		t.Error(answer)
	}
}

func TestAFleetWithNoStoreKeepsNoSnapshotsOrBuilds(t *testing.T) {
	r := newRig(t)
	r.store = ""
	r.node("a")
	f := r.front()
	f.want(http.StatusNotImplemented, "POST "+f.create("").path()+"/snapshots", "{}")
	if answer := f.want(http.StatusNotImplemented, "POST /v3/templates", `{"name": "new"}`); !strings.Contains(answer, "--store") {
		t.Error(answer)
	}
}
