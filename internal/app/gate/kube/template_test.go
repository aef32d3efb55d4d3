package kube_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/rollout"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/registry"
)

func (f fleet) testSchema(t *testing.T) {
	sum := "@sha256:" + strings.Repeat("a", 64)
	for ref, good := range map[string]bool{
		"r.example.com/a/b:V1.2_x": true, "127.0.0.1:5000/b": true, "[::1]:5000/b:v": true, "http://r.example.com/b" + sum: true, "r.example.com/b:v" + strings.ToUpper(sum): true,
		"S3://bucket/Some Prefix/b:v": true, "file:///dir/b:v": true, " s3://bucket/b\r\n": true, "oci://r.example.com/a_b-c.d": true,
		"": false, "local:latest": false, "/dir/b": false, "s3://bucket": false, "s3://bucket/": false, "ftp://host/b": false, "r.example.com/B": false,
		"r.example.com/b:": false, "r.example.com/b:a b": false, "r.example.com/b@sha256:abcd": false, "r.example.com//b": false, "r.example.com/" + strings.Repeat("a", 1024): false,
	} {
		if _, err := registry.ParseRef(ref); good && err != nil {
			t.Errorf("the test is wrong: %v", err)
		}
		if err := f.SetTemplate("checked", fmt.Sprintf("ref: %q", ref)); (err == nil) != good {
			t.Errorf("%.80q: %v", ref, err)
		}
	}
	for spec, field := range map[string]string{
		"pool: 1": "spec.ref", "ref: r.io/b, pool: -1": "spec.pool", "ref: r.io/b, pool: 1025": "spec.pool", "ref: r.io/b, pool: many": "spec.pool",
		"ref: r.io/b, warm: tepid": "spec.warm", "ref: r.io/b, pools: 1": "spec.pools", "ref: r.io/b, nodeSelector: [a]": "spec.nodeSelector",
		"ref: r.io/b, rollout: {percent: 0}": "spec.rollout.percent", "ref: r.io/b, pollSeconds: 0": "spec.pollSeconds",
	} {
		if err := f.SetTemplate("checked", spec); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: %v", spec, err)
		}
	}
	f.Do(http.MethodDelete, clustertest.Ours+"sandboxtemplates/checked", "", nil)
}

// table is what `kubectl get` shows.
func (f fleet) table(plural, name string) string {
	var table struct {
		ColumnDefinitions []struct{ Name string }
		Rows              []struct{ Cells []any }
	}
	f.Do(http.MethodGet, clustertest.Ours+plural+"/"+name, "", &table, "Accept", "application/json;as=Table;g=meta.k8s.io;v=v1")
	var cells []string
	for i, column := range table.ColumnDefinitions {
		cells = append(cells, fmt.Sprint(column.Name, "=", table.Rows[0].Cells[i]))
	}
	return strings.Join(cells, " ")
}

func (f fleet) testRollout(t *testing.T) {
	for name, labels := range map[string]string{"a": "zone: east", "b": "zone: east", "c": "zone: west"} {
		f.SetNode(name, labels, false)
		fatal.Must(0, clustertest.Simulate(t.Context(), f.node, name, func(m *cluster.Member) { m.Address = name + ":1" }, func(version string) bool { return !strings.HasSuffix(version, "bad") }))
	}
	control := func(ctx context.Context) {
		rollout.Control(ctx, rollout.Config{Cluster: f.gateway, Members: fatal.Must(cluster.WatchMembers(ctx, f.gateway)), Resolve: func(_ context.Context, ref string) (string, error) {
			return strings.Replace(ref, ":", "@", 1), nil
		}})
	}
	stopFirst := inBackground(t, control)
	fatal.Must(0, f.SetTemplate("app", `ref: "r.io/app:v1", pool: 2, nodeSelector: {zone: east}`))
	f.AwaitTemplate("app", func(s cluster.TemplateStatus) bool { return s.Stable == "r.io/app@v1" })

	inBackground(t, control)
	stopFirst()
	fatal.Must(0, f.SetTemplate("app", `ref: "r.io/app:bad", pool: 2, nodeSelector: {zone: east}`))
	status := f.AwaitTemplate("app", func(s cluster.TemplateStatus) bool { return s.HaltedOn != "" })
	await(t, "the halt is announced", func() bool { return strings.Contains(fmt.Sprint(f.Events("app")), "Halted: 0 of 2 nodes serve bad") })
	for got, want := range map[string]string{
		f.table("sandboxtemplates", "app"):           "Ref=r.io/app:bad Pool=2 Nodes=2 Ready=2 Updated=0 State=Halted ",
		f.table("sandboxnodes", "a"):                 "Address=a:1 Draining=false Drained=false Running=0 ",
		fmt.Sprint(status.Versions, status.Problems): "[{v1 2}] [{DoesNotRestore 1 [a] it is bad} {Waiting 1 [b] }]",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	for _, plural := range []string{"sandboxnodes", "nodeassignments"} {
		if record := fatal.Must(f.Call(http.MethodGet, clustertest.Ours+plural+"/a", "")); !strings.Contains(string(record), `"kind":"Node","name":"a"`) {
			t.Errorf("it would outlast its Node: %s", record)
		}
	}
}
