//go:build fleet

package e2e

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/fleettest"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// smallBase is the least that E2B's SDKs can use, so that one machine can hold a fleet of it.
var smallBase = &sharedTemplate{name: "small", recipe: func(t *testing.T) (string, []string) {
	image := testimage.Busybox(t, testimage.Options{
		User: "user", Workdir: "/home/user", Files: map[string]string{"bin/bash": "#!/bin/sh\nexec /bin/sh \"$@\"\n", "srv/index.html": "served\n"},
	})
	return writeTree(t, map[string]string{"template.yaml": `
name: small
from: ` + image + `
cpus: 1
memory: 192MiB
disk: 256MiB
start: [httpd, -f, -p, "127.0.0.1:8080", -h, /srv]
ready: {tcp: 8080}
`}), nil
}}

// testFleet is the nodes a, b and c, and the gateways 0 and 1.
type testFleet struct {
	*fleettest.Fleet
	nodes     map[string]*node
	processes map[string]*fleettest.Process
	echo      string
}

const fleetStore = "s3://" + testserver.Bucket + "/fleet"

func startFleet(t *testing.T) *testFleet {
	sdks(t)
	testserver.S3(t)
	operator, key, ref := newNode(t), t.TempDir()+"/operator", "s3://"+testserver.Bucket+"/small:latest"
	operator.env = []string{"SBX_KEY_PASSWORD="}
	operator.ok("sbxbuild", "keygen", key)
	operator.ok("sbxbuild", "copy", smallBase.ref(t), ref, "--sign-key", key+".key")
	echo := newLoopbackServer(t, "http", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, len(r.Header.Get("X-Token"))) }))
	f := &testFleet{fleettest.Start(t, binDir, fleetStore), map[string]*node{}, map[string]*fleettest.Process{}, echo.entry}
	for _, name := range []string{"a", "b", "c"} {
		f.nodes[name] = newNode(t)
		f.processes[name] = f.Node(name, f.nodes[name].home, "--key", key+".pub", "--allow", echo.entry, "--vmm", vmmName())
	}
	f.processes["0"], f.processes["1"] = f.Gateway(), f.Gateway()
	f.Share("base", ref, 1, len(f.nodes))
	return f
}

func (f *testFleet) url(gateway string) string { return "http://" + f.processes[gateway].Address }

// mend undoes what a scenario did, and returns when every node takes claims.
func (f *testFleet) mend(t *testing.T) {
	for name, p := range f.processes {
		if p.Start(); f.nodes[name] != nil {
			f.SetNode(name, "kubernetes.io/os: linux", false)
			eventually(t, name+" serves", func() bool {
				var member struct{ Spec cluster.Member }
				f.Do(http.MethodGet, clustertest.Ours+"sandboxnodes/"+name, "", &member)
				return !member.Spec.Draining && member.Spec.Templates["base"].Version != ""
			})
		}
	}
}

// obey does what a scenario asks, and returns its answer.
func (f *testFleet) obey(t *testing.T, verb, what string) string {
	switch verb {
	case "stop":
		f.processes[what].Stop()
	case "kill":
		f.processes[what].Kill()
	case "mend":
		f.mend(t)
	case "cordon":
		f.SetNode(what, "kubernetes.io/os: linux", true)
	case "stop-api":
		f.Stop()
	case "start-api":
		f.Restart()
	case "key":
		name, flags, _ := strings.Cut(what, " ")
		return f.AddKey(name, strings.Fields(flags)...)
	case "events":
		return strings.Join(f.Events(what), " ")
	case "records":
		var records struct{ Items []struct{} }
		f.Do(http.MethodGet, clustertest.Ours+"movedsandboxes", "", &records)
		return fmt.Sprint(len(records.Items))
	case "calls": // about sandboxes and tenants' templates
		calls := 0
		for call, count := range f.Requests() {
			if strings.HasSuffix(call, " movedsandboxes") || strings.HasSuffix(call, " tenanttemplates") {
				calls += count
			}
		}
		return fmt.Sprint(calls)
	case "where": // by its hostname
		var places []string
		for name, n := range f.nodes {
			if s, err := n.host().Sandbox(what); err == nil {
				places = append(places, name+":"+string(s.Info().State))
			}
		}
		return strings.Join(places, " ")
	case "share": // a tenant's template, as one of the operator's
		fatal.If(t, f.SetTemplate("borrowed", fmt.Sprintf("ref: %q", fleetStore+"/sbxgate-"+what+":latest")))
		defer f.Do(http.MethodDelete, clustertest.Ours+"sandboxtemplates/borrowed", "", nil)
		status := f.AwaitTemplate("borrowed", func(s cluster.TemplateStatus) bool {
			return s.Ready > 0 || s.HaltedOn != "" || strings.Contains(fmt.Sprint(s.Problems), "sign")
		})
		return fmt.Sprintf("%d %+q", status.Ready, fmt.Sprint(status.Problems))
	default:
		t.Fatalf("a scenario asks for %q", verb)
	}
	return ""
}

// play runs a scenario of sdk/fleet.py, which writes a line for each thing that it wants done.
func (f *testFleet) play(t *testing.T, scenario string) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, sdks(t)+"/bin/python", "sdk/fleet.py", scenario)
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + t.TempDir(), "GATEWAYS=" + f.url("0") + " " + f.url("1"), "ECHO=" + f.echo, "E2B_API_KEY=" + f.AddKey(scenario),
		"E2B_API_URL=" + f.url("0"), "E2B_SANDBOX_URL=" + f.url("0"), "E2B_VOLUME_API_URL=" + f.url("0"), "E2B_DOMAIN=localhost",
	}
	cmd.Stderr = t.Output()
	wishes, answers := bufio.NewScanner(must1(cmd.StdoutPipe())(t)), must1(cmd.StdinPipe())(t)
	fatal.If(t, cmd.Start())
	for wishes.Scan() {
		verb, what, _ := strings.Cut(wishes.Text(), " ")
		fmt.Fprintln(answers, f.obey(t, verb, what))
	}
	if err := cmd.Wait(); err != nil {
		t.Error(err)
	}
}

// TestFleet runs its scenarios on one fleet. Each can run alone, as -run TestFleet/drain does.
func TestFleet(t *testing.T) {
	f := startFleet(t)
	for _, scenario := range []string{"tour", "build", "drain", "cordon", "killed-node", "killed-gateway", "no-api-server"} {
		t.Run(scenario, func(t *testing.T) {
			f.mend(t)
			f.play(t, scenario)
		})
	}
	t.Run("mcp", func(t *testing.T) {
		f.mend(t)
		key, turn := f.AddKey("mcp"), make(chan string, 2)
		turn <- f.processes["0"].Address
		turn <- f.processes["1"].Address
		c := connectMCP(t, &mcp.StreamableClientTransport{Endpoint: f.url("0") + "/mcp", HTTPClient: &http.Client{Transport: inTurn{key, turn}}})
		c.sh("", "echo kept >file")
		for range 3 {
			assertEqual(t, "the file", c.sh("", "cat file"), "kept")
		}
	})
	t.Run("no-certificate", func(t *testing.T) {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
		reply, err := client.Get("https://" + f.processes["a"].Address + "/sandboxes")
		if err == nil {
			reply.Body.Close()
			t.Errorf("a node answers %s", reply.Status)
		}
	})
}

// inTurn sends each request to another gateway than the last, as a load balancer may.
type inTurn struct {
	key       string
	addresses chan string
}

func (b inTurn) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.URL.Host = <-b.addresses
	b.addresses <- r.URL.Host
	r.Header.Set("Authorization", "Bearer "+b.key)
	return http.DefaultTransport.RoundTrip(r)
}
