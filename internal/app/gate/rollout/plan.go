package rollout

import (
	"cmp"
	"slices"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
)

// node is a member that a template selects.
type node struct {
	*cluster.Member
	silent   bool
	report   cluster.Report
	assigned cluster.Assigned
}

func selects(selector, labels map[string]string) bool {
	for key, want := range selector {
		if value, ok := labels[key]; !ok || value != want {
			return false
		}
	}
	return true
}

// state says why a node does not serve target, or is empty if it does.
func (n *node) state(target string) string {
	switch {
	case n.silent:
		return reasonSilent
	case n.Draining:
		return reasonDraining
	case n.report.Version == target:
		return ""
	case n.assigned.Version != target:
		return reasonWaiting
	case n.report.Failed == target:
		return n.report.Reason
	}
	return reasonTrying
}

// halts is true of a node on which one version restores, and target does not. One on
// which none does says more about itself than about the target.
func (n *node) halts(target string) bool {
	return n.report.Failed == target && n.report.Version != "" && !isPassing(n.report.Reason)
}

// plan moves a rollout on. It changes the nodes' assignments, and status's Stable and
// HaltedOn. It keeps nothing between calls, so any leader can go on from another.
func plan(spec cluster.TemplateSpec, status *cluster.TemplateStatus, nodes []*node) {
	target := status.Target
	if target == "" {
		return
	}
	status.HaltedOn = haltedOn(status, nodes)
	var waiting []*node
	var trying, held, updated int
	for _, n := range nodes {
		n.settle(status)
		switch state := n.state(target); {
		case state == "":
			updated++
		case state == reasonWaiting:
			waiting = append(waiting, n)
		case state == reasonTrying:
			trying++
		case isPassing(state):
			held++
		}
	}
	if status.HaltedOn == "" {
		// The first to try is one that would halt the rollout, and has room.
		slices.SortStableFunc(waiting, func(a, b *node) int {
			return cmp.Or(cmp.Compare(min(len(b.report.Version), 1), min(len(a.report.Version), 1)), cmp.Compare(b.Room.Memory, a.Room.Memory))
		})
		batch := batchSize(spec.Rollout, len(nodes))
		window := batch
		if updated == 0 && status.Stable != "" {
			window = 1
		}
		// A few nodes that cannot try yet hold nobody up. If many cannot, the store is in trouble.
		free := max(0, window-trying-max(0, held-batch))
		for _, n := range waiting[:min(free, len(waiting))] {
			n.assigned = cluster.Assigned{Version: target, Fallback: cmp.Or(n.report.Version, status.Stable)}
		}
		if updated > 0 && trying+len(waiting) == 0 {
			status.Stable = target
		}
	}
	for _, n := range nodes {
		n.assigned.Pool, n.assigned.Warm = spec.Pool, spec.Warm
		if n.assigned.Fallback == n.assigned.Version {
			n.assigned.Fallback = ""
		}
	}
}

// settle makes the assignments that need no turn.
func (n *node) settle(status *cluster.TemplateStatus) {
	switch {
	case n.assigned.Version == status.Target:
	case n.assigned.Version == "":
		n.assigned.Version = cmp.Or(n.report.Version, status.Stable)
	case n.report.Version == status.Target:
		n.assigned = cluster.Assigned{Version: status.Target}
	case n.report.Failed == n.assigned.Version: // which is wanted no more
		n.assigned = cluster.Assigned{Version: cmp.Or(n.report.Version, status.Stable)}
	}
}

func haltedOn(status *cluster.TemplateStatus, nodes []*node) (first string) {
	for _, n := range nodes {
		// A node that restarts has no report for a while, and the rollout stays halted.
		if n.Name == status.HaltedOn && n.report.Version != status.Target {
			return n.Name
		}
		if first == "" && n.halts(status.Target) {
			first = n.Name
		}
	}
	return first
}

func batchSize(r cluster.Rollout, nodes int) int {
	return max(1, min(nodes*cmp.Or(r.Percent, 10)/100, cmp.Or(r.MaxNodes, 100)))
}
