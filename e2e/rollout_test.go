package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"testing"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/rollout"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/registry"
)

func TestRolloutOverRealNodes(t *testing.T) {
	t.Parallel()
	skipInLab(t, "a rollout does not depend on the VMM")
	builder, store, key := newNode(t), "file://"+t.TempDir(), filepath.Join(t.TempDir(), "ci")
	builder.ok("sbxbuild", "keygen", key)
	builder.ok("sbxbuild", "copy", hooked.ref(t), store+"/unsigned:latest")
	builder.ok("sbxbuild", "copy", hooked.ref(t), store+"/app:latest", "--sign-key", key+".key")
	source := builder.start(store + "/app:latest").ID
	push := func(script string) {
		builder.sh(source, script)
		builder.ok("sbxpull", "snapshot", source, "-t", "next")
		builder.ok("sbxbuild", "copy", "next", store+"/app:latest", "--sign-key", key+".key")
	}

	fleet := clustertest.Memory()
	ctx, stop := context.WithCancel(t.Context())
	var controlling sync.WaitGroup
	defer controlling.Wait()
	defer stop()
	nodes, pools := map[string]*node{"a": newNode(t), "b": newNode(t)}, map[string]*rollout.Pools{}
	leaves := map[string]func(){}
	start := func(name string) {
		h := must1(host.Open(host.Options{Home: nodes[name].home, Keys: []string{key + ".pub"}}))(t)
		running, leave := context.WithCancel(ctx)
		following := must1(rollout.Follow(running, must1(cluster.Join(running, fleet.Cluster, name, func(*cluster.Member) {}))(t), h))(t)
		pools[name], leaves[name] = following, func() { leave(); following.Close() }
		t.Cleanup(leaves[name])
	}
	start("a")
	start("b")
	members := must1(cluster.WatchMembers(ctx, fleet.Cluster))(t)
	controlling.Go(func() {
		rollout.Control(ctx, rollout.Config{Cluster: fleet.Cluster, Members: members, Resolve: rollout.InStores(builder.dirs, logging.Discard)})
	})
	for name, ref := range map[string]string{"app": store + "/app", "unsigned": store + "/unsigned", "missing": store + "/missing", "local": "app"} {
		spec := cluster.TemplateSpec{Ref: ref, Pool: 1, PollSeconds: 1}
		must1(fleet.Templates.Swap(ctx, cluster.Entry[cluster.Template]{Name: name, Value: cluster.Template{Spec: spec}}))(t)
	}
	await := func(name, reason, formerTarget string) (status cluster.TemplateStatus) {
		t.Helper()
		clustertest.Await(t, func() error {
			status = must1(fleet.Templates.Read(ctx, name))(t).Value.Status
			if len(status.Conditions) == 0 || status.Conditions[2].Reason != reason || status.Target == formerTarget {
				return fmt.Errorf("%s is not %s: %+v", name, reason, status)
			}
			return nil
		})
		return status
	}
	serves := func(name string) string {
		ref, _ := pools[name].Shared("app")
		box := must1(pools[name].Find(must1(registry.ParseRef(ref))(t)).Claim(ctx, host.StartOptions{}))(t)
		defer func() { fatal.If(t, box.Stop(ctx)) }()
		return nodes[name].sh(box.ID(), "cat version")
	}

	first := await("app", "Complete", "none")
	await("unsigned", "Unsigned", "none")
	await("missing", "Missing", "none")
	await("local", "BadReference", "none")

	push("echo two > version")
	second := await("app", "Complete", first.Target)
	assertEqual(t, "what the nodes serve", serves("a")+" "+serves("b"), "two two")

	push("echo three > version; rm /tmp/hook; mkdir /tmp/hook") // so it restores, but its on_restore fails
	halted := await("app", "Halted", second.Target)
	assertContains(t, fmt.Sprint(halted.Problems, halted.Versions), "{DoesNotRestore 1 ", "on_restore", "{Waiting 1 ", "{"+second.Digest+" 2}")

	leaves[halted.HaltedOn]()
	start(halted.HaltedOn)
	eventually(t, "the restarted node serves", func() bool { _, ok := pools[halted.HaltedOn].Shared("app"); return ok })
	assertEqual(t, "what the nodes serve after a bad version", serves("a")+" "+serves("b"), "two two")

	fatal.If(t, fleet.Templates.Delete(ctx, "unsigned", must1(fleet.Templates.Read(ctx, "unsigned"))(t).Revision))
	eventually(t, "a deleted template is forgotten", func() bool { return !members.Knows("unsigned") })
}
