package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// newTrustedServer has a certificate that the node's sandboxes accept on the host.
func (n *node) newTrustedServer(handler http.Handler) (entry string) {
	config, root := testserver.TLSFor(n.t, "host.sbx.internal")
	n.env = append(n.env, "SSL_CERT_FILE="+root)
	server := httptest.NewUnstartedServer(handler)
	server.TLS, server.EnableHTTP2 = config, true
	server.StartTLS()
	n.t.Cleanup(server.Close)
	return hostEntry(server.Listener.Addr().String())
}

// digestOf stands for a value that the guest must not be shown.
func digestOf(value string) string { return fmt.Sprintf("%.4x", sha256.Sum256([]byte(value))) }

func tellDigest(w http.ResponseWriter, r *http.Request) {
	fmt.Fprint(w, r.Proto, " ", digestOf(strings.Join(r.Header.Values("Authorization"), ",")))
}

func TestInjection(t *testing.T) {
	t.Parallel()
	const first, second, third = "f1rst-t0ken-value", "s3cond-t0ken-value", "th1rd-t0ken-value"
	n, ref := newNode(t), terminalTemplate.ref(t)
	dir := writeTree(t, map[string]string{"token": first + "\r\n", "repo/README": "cloned\n"})
	fatal.If(t, exec.Command("sh", "-ec", `cd "$0"; git init -q; git add .; git -c user.name=t -c user.email=t@example.com -c commit.gpgsign=false commit -qm first`, dir+"/repo").Run())
	backend := &cgi.Handler{Path: testimage.Tool(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"}}
	api := n.newTrustedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/":
			tellDigest(w, r)
		case r.Header.Get("Authorization") == "Bearer "+first:
			backend.ServeHTTP(w, r)
		default:
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	impostor := newLoopbackServer(t, "https", http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a server with a wrong certificate got a request") }))
	rule := func(entry, source string) string {
		return "host=" + entry + ",header=Authorization,prefix=Bearer ," + source
	}
	info := n.start(ref, "--allow", api, "--allow", impostor.entry, "-e", "PIP_CERT=/etc/hostname",
		"--inject", rule(api, "src="+dir+"/token,ttl=4s"), "--inject", rule(impostor.entry, "cmd=echo once"))
	id, curl := info.ID, "curl -sS -H 'Authorization: mine' https://"+api
	saw := func(value string) string { return "HTTP/2.0 " + digestOf(value) }

	assertEqual(t, "curl", n.sh(id, curl+"; echo; "+curl+" --http1.1"), saw("Bearer "+first)+"\nHTTP/1.1 "+digestOf("Bearer "+first))
	assertEqual(t, "git", n.sh(id, "git clone -q https://"+api+"/repo; cat repo/README"), "cloned")
	assertEqual(t, "curl's status", n.try("sbxpull", "exec", id, "--", "curl", "-k", impostor.url).code, 35)
	assertEqual(t, "a bundle of the user's", n.sh(id, `cat $PIP_CERT $SSL_CERT_FILE | grep -cF "$(sed -n 3p $NODE_EXTRA_CA_CERTS)"`), "2")
	assertContains(t, readFile(t, fmt.Sprintf("/proc/%d/status", info.PID)), "NoNewPrivs:\t1", "Seccomp:\t2")
	fatal.If(t, os.WriteFile(dir+"/token", []byte(second), 0o600))
	eventually(t, "the value is renewed", func() bool { return n.sh(id, curl) == saw("Bearer "+second) })
	n.fails("may run no program", "sbxpull", "update", id, "--inject", rule(api, "cmd=echo late"))

	// The copy stands for what a running program has read.
	n.sh(id, "cp $SSL_CERT_FILE read.pem")
	curl += " --cacert read.pem --capath /none"
	given, bare := n.id("fork", id, "--inject", rule(api, "cmd=echo forked,ttl=1h")), n.id("fork", id)
	assertEqual(t, "a fork that is given one", n.sh(given, curl), saw("Bearer forked"))
	assertEqual(t, "a fork that is not", n.sh(bare, curl+" -k"), saw("mine"))
	n.ok("sbxpull", "stop", given, bare)

	n.ok("sbxpull", "pause", id)
	// The template's own files are large, and older than the values.
	found := n.finish(exec.Command("grep", "-rlF", "--exclude-dir=template", "--exclude=scratch.ext4", "t0ken-value", filepath.Join(n.dirs.Paused(), id), n.dirs.Logs()))
	assertEqual(t, "traces of the values", found, result{code: 1})
	fatal.If(t, os.WriteFile(dir+"/token", []byte(third), 0o600))
	n.ok("sbxpull", "resume", id)
	assertEqual(t, "after a resume", n.sh(id, curl), saw("Bearer "+third))

	s := must1(n.serve(ref, 0).Sandbox(t.Context(), id))(t)
	fatal.If(t, s.Update(t.Context(), host.Update{Inject: []host.Injection{{Host: api, Header: "Authorization", From: host.Secret{Value: []byte("literal")}}}}))
	assertEqual(t, "after an update", n.sh(id, curl), saw("literal"))
	fatal.If(t, s.Update(t.Context(), host.Update{Inject: []host.Injection{}}))
	assertEqual(t, "after the last", n.sh(id, curl+" -k"), saw("mine"))
}

func TestInjectionIntoAnImageWithNoCertificates(t *testing.T) {
	t.Parallel()
	n, server := newNode(t), newLoopbackServer(t, "http", http.HandlerFunc(tellDigest))
	n.env = []string{"TOKEN=value"}
	id := n.start(busybox.ref(t), "--allow", server.entry).ID
	n.ok("sbxpull", "update", id, "--inject", "host="+server.entry+",header=authorization,env=TOKEN")
	assertEqual(t, "plain HTTP", n.sh(id, "grep -c BEGIN $SSL_CERT_FILE; wget -qO- "+server.url), "1\nHTTP/1.1 "+digestOf("value"))
	n.ok("sbxpull", "snapshot", id, "-t", "kept:1")
	assertEqual(t, "a start from its snapshot", n.sh(n.start("kept:1", "--allow", server.entry).ID, "wget -qO- "+server.url+"; echo $SSL_CERT_FILE"), "HTTP/1.1 "+digestOf(""))
}
