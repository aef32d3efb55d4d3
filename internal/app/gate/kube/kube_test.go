package kube_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/kube"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

func assertIs(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	clustertest.Await(t, func() error {
		if !holds() {
			return errors.New("waited in vain until " + what)
		}
		return nil
	})
}

// fleet reaches one API server as each of the chart's accounts, and as its administrator.
type fleet struct {
	*clustertest.Server
	node, gateway, admin *cluster.Cluster
}

// One server takes seconds to start, so the parts share it.
func TestOnARealAPIServer(t *testing.T) {
	s := clustertest.Start(t)
	open := func(file string) *cluster.Cluster {
		return fatal.Must(kube.Open(kube.Config{Kubeconfig: file, Log: logging.New(func(format string, args ...any) { fmt.Printf(format+"\n", args...) })}))
	}
	f := fleet{s, open(s.Kubeconfig(clustertest.Node)), open(s.Kubeconfig(clustertest.Gateway)), open(s.Admin)}
	for _, part := range []struct {
		name string
		run  func(fleet, *testing.T)
	}{
		{"schema", fleet.testSchema}, {"accounts", fleet.testAccounts}, {"secrets", fleet.testSecrets}, {"upgrade", fleet.testUpgrade},
		{"moved", fleet.testMoved}, {"owned", fleet.testOwned}, {"keys", fleet.testKeys}, {"rollout", fleet.testRollout}, {"outage", fleet.testOutage},
	} {
		t.Run(part.name, func(t *testing.T) { part.run(fleet{s.In(t), f.node, f.gateway, f.admin}, t) })
	}
}

func (f fleet) testMoved(t *testing.T) {
	ctx, name := t.Context(), cluster.MovedName("an id")
	stored := fatal.Must(f.node.Moved.Swap(ctx, cluster.Entry[cluster.Moved]{Name: name, Value: cluster.Moved{Tenant: "t", Ref: "s3://b/x", Memory: 1<<62 + 1}}))
	view := fatal.Must(cluster.Watch(ctx, f.gateway.Moved))
	var winners atomic.Int32
	var racing sync.WaitGroup
	for i := range 16 {
		racing.Go(func() {
			claim := stored
			claim.Value.Node = fmt.Sprint("node-", i)
			if _, err := f.node.Moved.Swap(ctx, claim); err == nil {
				winners.Add(1)
			} else {
				assertIs(t, "a loser", err, errkind.ErrConflict)
			}
		})
	}
	racing.Wait()
	won := fatal.Must(f.node.Moved.Read(ctx, name))
	if winners.Load() != 1 || won.Value.Node == "" || won.Value.Memory != 1<<62+1 {
		t.Fatalf("%d won, and the record is %+v", winners.Load(), won)
	}
	await(t, "the gateway knows the winner", func() bool { e, _ := view.Get(name); return e == won })

	_, err := f.node.Moved.Swap(ctx, cluster.Entry[cluster.Moved]{Name: name, Value: stored.Value})
	assertIs(t, "making it again", err, errkind.ErrConflict)
	assertIs(t, "deleting it as it was", f.node.Moved.Delete(ctx, name, stored.Revision), errkind.ErrConflict)
	assertIs(t, "deleting it", f.node.Moved.Delete(ctx, name, won.Revision), nil)
	assertIs(t, "deleting it again", f.node.Moved.Delete(ctx, name, won.Revision), errkind.ErrNotFound)
	_, err = f.node.Moved.Swap(ctx, won)
	assertIs(t, "bringing it back", err, errkind.ErrConflict)
	for _, name := range []string{name, "", "a/b", "UPPER"} {
		_, err = f.gateway.Moved.Read(ctx, name)
		assertIs(t, "reading "+name, err, errkind.ErrNotFound)
	}
	await(t, "the gateway forgets it", func() bool { return len(view.List()) == 0 })
}

func (f fleet) testOwned(t *testing.T) {
	ctx := t.Context()
	f.Do(http.MethodPatch, clustertest.Ours+"tenanttemplates/damaged",
		"{apiVersion: sbxkit.github.io/v1alpha1, kind: TenantTemplate, metadata: {name: damaged}, spec: {size: large}}", nil)
	view := fatal.Must(cluster.Watch(ctx, f.node.Owned))
	mine := fatal.Must(view.Swap(ctx, cluster.Entry[cluster.Owned]{Name: "one", Value: cluster.Owned{Tenant: "me", Names: []string{"app:default"}}}))
	fatal.Must(view.Swap(ctx, cluster.Entry[cluster.Owned]{Name: "two", Value: cluster.Owned{Tenant: "you"}}))
	if diff := cmp.Diff([]cluster.Entry[cluster.Owned]{mine}, fatal.Must(f.gateway.Owned.ReadAll(ctx, "me"))); diff != "" || len(view.List()) != 2 {
		t.Errorf("the view has %v\n%s", view.List(), diff)
	}
}

func (f fleet) testKeys(t *testing.T) {
	ring, mirror := cluster.Keyring{Context: t.Context(), Keys: f.admin.Keys}, tenant.Keys{Dir: t.TempDir()}
	fatal.Must(0, cluster.MirrorKeys(t.Context(), f.node, mirror))
	opens := func(key string) bool { _, err := mirror.Authenticate(key); return err == nil }
	const secrets = "/api/v1/namespaces/sbxkit-keys/secrets/"
	for _, name := range []string{"ci", "Odd_name.-"} {
		key := fatal.Must(ring.Add(name, tenant.DefaultLimits))
		await(t, name+" opens", func() bool { return opens(key) })
		fatal.Must(0, ring.SetLimits(name, func(l *tenant.Limits) { l.Rate = 7 }))
		await(t, "its limit changes", func() bool { return fatal.Must(mirror.Authenticate(key)).Limits.Rate == 7 })
		if all := fatal.Must(ring.List()); len(all) != 1 || all[0].Name != name {
			t.Errorf("the keys are %+v", all)
		}
		fatal.Must(0, ring.Remove(strings.ToUpper(name)))
		await(t, "it is revoked", func() bool { return !opens(key) })
	}

	key := fatal.Must(ring.Add("edited", tenant.DefaultLimits))
	f.Do(http.MethodPatch, secrets+"edited", "{apiVersion: v1, kind: Secret, metadata: {name: edited}, stringData: {key.json: oops}}", nil)
	fresh := tenant.Keys{Dir: t.TempDir()}
	fatal.Must(0, cluster.MirrorKeys(t.Context(), f.gateway, fresh))
	if _, err := fresh.Authenticate(key); err == nil || len(fatal.Must(fresh.List())) != 1 {
		t.Errorf("a damaged key must open nothing, and keep its tenant: %v", err)
	}

	elsewhere := fatal.Must(kube.Open(kube.Config{Kubeconfig: f.Admin, Namespace: "other"}))
	if _, err := (cluster.Keyring{Context: t.Context(), Keys: elsewhere.Keys}).Add("ci", tenant.DefaultLimits); err == nil || !strings.Contains(err.Error(), "install the chart") {
		t.Errorf("in a namespace with no fleet: %v", err)
	}
}

func (f fleet) testOutage(t *testing.T) {
	ctx := t.Context()
	f.SetNode("steady", "", false)
	node := fatal.Must(cluster.Join(ctx, f.node, "steady", func(m *cluster.Member) { m.Room.Memory = 1 << 40 }))
	members := fatal.Must(cluster.WatchMembers(ctx, f.gateway))
	f.Stop()
	assertIs(t, "a write", node.Warn(ctx, "Test", ""), errkind.ErrTemporary)
	_, err := f.node.Moved.Read(ctx, "any")
	assertIs(t, "a read", err, errkind.ErrTemporary)
	if picked := fatal.Must(members.Pick(cluster.Need{})); picked.Name != "steady" {
		t.Errorf("picked %s", picked.Name)
	}
	f.Restart()
	f.SetNode("steady", "", true)
	await(t, "the cordon reaches the node, and then the gateway", func() bool { m, _ := members.Get("steady"); return node.Cordoned() && m.Draining })
	fatal.Must(0, node.Warn(ctx, "CannotMove", "it has a volume"))
	if events := f.Events("steady"); len(events) != 1 || events[0] != "CannotMove: it has a volume" {
		t.Errorf("the events are %q", events)
	}
}

func TestABadKubeconfigIsRefusedAtOnce(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	file := func(text string) string {
		path := filepath.Join(t.TempDir(), "config")
		fatal.Must(0, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	for path, want := range map[string]string{
		"": "not in a pod", file("") + ".absent": "no such file", file(""): "no current context", file("[not, one]"): "reading the kubeconfig",
		file("current-context: a\ncontexts: [{name: a, context: {cluster: b}}]"): "invalid configuration",
	} {
		if _, err := kube.Open(kube.Config{Kubeconfig: path}); !errors.Is(err, errkind.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// inBackground runs do until the test ends, and waits for it then.
func inBackground(t *testing.T, do func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { do(ctx) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}
