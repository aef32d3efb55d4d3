package rollout

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// world has a real controller, on a fake clock, and nodes that take 10 s to try a version.
type world struct {
	*clustertest.Fake
	t           *testing.T
	stopLeader  context.CancelFunc
	stopNode    map[string]context.CancelFunc
	generations int64

	mu   sync.Mutex
	tags map[string]string
	// fails gives the reason for which a version does not restore on a node, if any.
	fails func(node, version string) string
	// tried lists the nodes that began on each version, and crowds how many were then at it.
	tried  map[string][]string
	crowds map[string][]int
	trying map[string]int
}

func inWorld(t *testing.T, nodes int, test func(w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{
			Fake: clustertest.Memory(), t: t, stopNode: map[string]context.CancelFunc{}, tags: map[string]string{"app": "app@v1"},
			fails: func(string, string) string { return "" }, tried: map[string][]string{}, crowds: map[string][]int{}, trying: map[string]int{},
		}
		t.Cleanup(func() { time.Sleep(time.Minute) })
		for i := range nodes {
			name := fmt.Sprintf("n%02d", i)
			fatal.Must(w.Machines.Swap(t.Context(), cluster.Entry[cluster.Machine]{Name: name, Value: cluster.Machine{Labels: map[string]string{"odd": fmt.Sprint(i%2 == 1)}}}))
			w.startNode(name)
		}
		w.startLeader()
		w.want("app", cluster.TemplateSpec{Ref: "app", Pool: 2})
		test(w)
	})
}

func (w *world) startLeader() {
	var ctx context.Context
	ctx, w.stopLeader = context.WithCancel(w.t.Context())
	go Control(ctx, Config{w.Cluster, fatal.Must(cluster.WatchMembers(ctx, w.Cluster)), func(ctx context.Context, ref string) (string, error) {
		if ref == "slow" {
			<-ctx.Done()
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.tags[ref] == "" {
			return "", fmt.Errorf("%s: %w", ref, errkind.ErrNotFound)
		}
		return w.tags[ref], nil
	}})
}

func (w *world) startNode(name string) {
	ctx, stop := context.WithCancel(w.t.Context())
	w.stopNode[name] = stop
	reports := map[string]cluster.Report{}
	node := fatal.Must(cluster.Join(ctx, w.Cluster, name, func(m *cluster.Member) { w.set(func() { m.Templates = maps.Clone(reports) }) }))
	assignments, changed := fatal.Must(cluster.WatchOne(ctx, w.Assignments, name)), cluster.NewSignal()
	assignments.Notify(changed)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-changed:
			case <-time.After(3 * time.Minute):
			}
			assignment, _ := assignments.Get(name)
			next := map[string]cluster.Report{}
			for template, want := range assignment.Value.Templates {
				next[template] = w.try(name, want, reports[template])
			}
			w.set(func() { reports = next })
			node.PublishSoon()
		}
	}()
}

func (w *world) try(node string, want cluster.Assigned, was cluster.Report) cluster.Report {
	version := want.Version
	if was.Version == version {
		return cluster.Report{Version: version, Idle: want.Pool}
	}
	w.set(func() {
		if w.trying[version]++; was.Failed != version {
			w.tried[version], w.crowds[version] = append(w.tried[version], node), append(w.crowds[version], w.trying[version])
		}
	})
	time.Sleep(10 * time.Second)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.trying[version]--
	reason := w.fails(node, version)
	if reason == "" {
		return cluster.Report{Version: version, Idle: want.Pool}
	} else if was.Version == "" && w.fails(node, want.Fallback) == "" {
		was.Version = want.Fallback
	}
	return cluster.Report{Version: was.Version, Failed: version, Reason: reason, Message: "because of " + reason}
}

func (w *world) set(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *world) push(version string) { w.set(func() { w.tags["app"] = version }) }

func (w *world) want(name string, spec cluster.TemplateSpec) {
	synctest.Wait()
	e, _ := w.Templates.Read(w.t.Context(), name) // there may be none
	w.generations++
	e.Name, e.Value.Spec, e.Value.Generation = name, spec, w.generations
	fatal.Must(w.Templates.Swap(w.t.Context(), e))
}

// expect lets a rollout end, and compares the status in short.
func (w *world) expect(name, want string) cluster.TemplateStatus {
	w.t.Helper()
	time.Sleep(5 * time.Minute)
	status := fatal.Must(w.Templates.Read(w.t.Context(), name)).Value.Status
	var words []string
	for _, c := range status.Conditions {
		words = append(words, c.Reason)
	}
	for _, v := range status.Versions {
		words = append(words, fmt.Sprint(v.Digest, "=", v.Nodes))
	}
	for _, p := range status.Problems {
		words = append(words, fmt.Sprint(p.Reason, ":", p.Nodes))
	}
	slices.Sort(words[len(status.Conditions):])
	if got := strings.Join(words, " "); got != want {
		w.t.Fatalf("%s is\n%s, want\n%s\n%+v", name, got, want, status)
	}
	return status
}

func (w *world) trials(version string) (nodes []string, crowds []int) {
	w.set(func() { nodes, crowds = slices.Clone(w.tried[version]), slices.Clone(w.crowds[version]) })
	return nodes, crowds
}

func TestAMovedTagRollsOverOneNodeAndThenAFewAtATime(t *testing.T) {
	inWorld(t, 30, func(w *world) {
		w.expect("app", "Found Serving Complete v1=30")
		w.push("app@v2")
		time.Sleep(90 * time.Second)
		w.stopLeader()
		w.startLeader()
		status := w.expect("app", "Found Serving Complete v2=30")
		if _, crowds := w.trials("app@v2"); len(crowds) != 30 || crowds[1] != 1 || slices.Max(crowds) != 3 || status.Stable != "app@v2" {
			t.Errorf("nodes at it at once: %v; stable is %s", crowds, status.Stable)
		}
		var reasons []string
		for _, event := range w.Events() {
			reasons = append(reasons, event.Reason)
		}
		if got := strings.Join(reasons, " "); got != "Found RollingOut Serving Complete Found RollingOut Complete" {
			t.Errorf("the events are %s", got)
		}

		before := fatal.Must(w.Templates.Read(t.Context(), "app")).Revision
		w.expect("app", "Found Serving Complete v2=30")
		if fatal.Must(w.Templates.Read(t.Context(), "app")).Revision != before {
			t.Error("the status was written with no news")
		}
	})
}

func TestARolloutStopsAtTheFirstNodeOnWhichItDoesNotRestore(t *testing.T) {
	for _, reason := range []string{reasonDoesNotRestore, reasonUnsigned, reasonDoesNotFit} {
		inWorld(t, 20, func(w *world) {
			w.expect("app", "Found Serving Complete v1=20")
			w.set(func() {
				w.fails = func(_, version string) string { return map[string]string{"app@bad": reason}[version] }
			})
			w.push("app@bad")
			halted := "Found Serving Halted " + reason + ":1 "
			status := w.expect("app", halted+"Waiting:19 v1=20")
			if last := w.Events()[len(w.Events())-1]; !last.Warning || !strings.Contains(last.Message, status.HaltedOn+": because of "+reason) {
				t.Errorf("the event is %+v", last)
			}

			// Nor do restarts move it on, and a node that joins gets the last good version.
			w.stopNode[status.HaltedOn]()
			w.stopLeader()
			w.startNode(status.HaltedOn)
			w.startLeader()
			w.startNode("new")
			w.expect("app", halted+"Waiting:20 v1=21")
			if nodes, _ := w.trials("app@bad"); len(slices.Compact(nodes)) != 1 {
				t.Errorf("it was tried on %v", nodes)
			}
			w.push("app@v1")
			w.expect("app", "Found Serving Complete v1=21")
		})
	}
}

func TestAHaltedRolloutGoesOnWhenItsNodeIsMendedOrGone(t *testing.T) {
	inWorld(t, 6, func(w *world) {
		w.expect("app", "Found Serving Complete v1=6")
		broken := map[string]string{"n02": reasonDoesNotRestore, "n04": reasonDoesNotRestore}
		w.set(func() { w.fails = func(node, _ string) string { return broken[node] } })
		w.push("app@v2")
		w.expect("app", "Found Serving Halted DoesNotRestore:1 Waiting:3 v1=4 v2=2")
		w.set(func() { delete(broken, "n02") })
		w.expect("app", "Found Serving Halted DoesNotRestore:1 Waiting:1 v1=2 v2=4")
		w.stopNode["n04"]()
		w.expect("app", "Found Serving Halted Silent:1 Waiting:1 v1=1 v2=4")
		fatal.Must(0, w.Members.Delete(t.Context(), "n04", fatal.Must(w.Members.Read(t.Context(), "n04")).Revision))
		w.expect("app", "Found Serving Complete v2=5")
	})
}

func TestNodesThatCannotTryHoldNobodyUp(t *testing.T) {
	inWorld(t, 6, func(w *world) {
		troubles := map[string]string{"n00": reasonDoesNotFit}
		w.set(func() { w.fails = func(node, _ string) string { return troubles[node] } })
		w.expect("app", "Found Serving Complete DoesNotFit:1 v1=5")
		w.set(func() { troubles["n01"] = reasonNoRoom })
		w.stopNode["n02"]()
		machine := fatal.Must(w.Machines.Read(t.Context(), "n03"))
		machine.Value.Cordoned = true
		fatal.Must(w.Machines.Swap(t.Context(), machine))
		w.push("app@v2")
		w.expect("app", "Found Serving NoRoom DoesNotFit:1 Draining:1 NoRoom:1 Silent:1 v1=1 v2=2")
	})
}

func TestAStoreInTroubleIsNotAskedByEveryNode(t *testing.T) {
	inWorld(t, 20, func(w *world) {
		w.expect("app", "Found Serving Complete v1=20")
		w.set(func() { w.fails = func(string, string) string { return reasonUnreachable } })
		w.push("app@v2")
		w.expect("app", "Found Serving RollingOut StoreUnreachable:3 Waiting:17 v1=20")
		w.set(func() { w.fails = func(string, string) string { return "" } })
		w.expect("app", "Found Serving Complete v2=20")
		w.push("")
		w.expect("app", "Missing Serving Complete v2=20")
	})
}

func TestAnOutageOfTheAPIServerOnlyDelaysARollout(t *testing.T) {
	inWorld(t, 10, func(w *world) {
		w.expect("app", "Found Serving Complete v1=10")
		w.push("app@v2")
		time.Sleep(90 * time.Second)
		w.SetDown(true)
		time.Sleep(time.Hour)
		w.SetDown(false)
		w.expect("app", "Found Serving Complete v2=10")
		if _, crowds := w.trials("app@v2"); slices.Max(crowds) != 1 || len(w.Events()) != 7 {
			t.Errorf("nodes at it at once: %v; the events are %+v", crowds, w.Events())
		}
		for _, stop := range w.stopNode {
			stop()
		}
		w.expect("app", "Found Silent Silent Silent:10")
	})
}

func TestABadTemplateSaysWhyAndDisturbsNoOther(t *testing.T) {
	inWorld(t, 4, func(w *world) {
		w.set(func() {
			w.tags["unsigned"], w.tags["arm"] = "unsigned@v1", "arm@v1"
			w.fails = func(_, version string) string {
				return map[string]string{"unsigned@v1": reasonUnsigned, "arm@v1": reasonDoesNotFit}[version]
			}
		})
		for _, name := range []string{"unsigned", "arm", "missing", "slow"} {
			w.want(name, cluster.TemplateSpec{Ref: name})
		}
		w.want("nowhere", cluster.TemplateSpec{Ref: "app", NodeSelector: map[string]string{"gpu": ""}})
		w.expect("app", "Found Serving Complete v1=4")
		w.expect("unsigned", "Found Unsigned Unsigned Unsigned:4")
		w.expect("arm", "Found FitsNoNode FitsNoNode DoesNotFit:4")
		w.expect("missing", "Missing Missing Missing")
		w.expect("nowhere", "Found NoNodeSelected NoNodeSelected")

		w.want("app", cluster.TemplateSpec{Ref: "app", Pool: 5, NodeSelector: map[string]string{"odd": "true"}})
		fatal.Must(0, w.Templates.Delete(t.Context(), "arm", fatal.Must(w.Templates.Read(t.Context(), "arm")).Revision))
		w.expect("app", "Found Serving Complete v1=2")
		even, odd := fatal.Must(w.Members.Read(t.Context(), "n00")).Value.Templates, fatal.Must(w.Members.Read(t.Context(), "n01")).Value.Templates
		if len(even) != 1 || len(odd) != 2 || odd["app"].Idle != 5 {
			t.Errorf("the nodes have %+v and %+v", even, odd)
		}
	})
}
