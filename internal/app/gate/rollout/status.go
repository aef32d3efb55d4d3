package rollout

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
)

// The types of condition.
const (
	conditionResolved = "Resolved"
	conditionReady    = "Ready"
	conditionUpdated  = "Updated"
)

const (
	reasonHalted     = "Halted"
	reasonRollingOut = "RollingOut"
	maxExamples      = 5
)

func digestOf(version string) string { return version[strings.LastIndexByte(version, '@')+1:] }

// count fills in the figures of a status.
func count(status *cluster.TemplateStatus, nodes []*node) {
	status.Selected, status.Ready, status.Updated, status.Versions, status.Problems = len(nodes), 0, 0, nil, nil
	if status.Target == "" {
		return
	}
	for _, n := range nodes {
		if n.report.Version != "" && !n.silent && !n.Draining {
			status.Ready++
			digest := digestOf(n.report.Version)
			element(&status.Versions, cluster.Served{Digest: digest}, func(s cluster.Served) bool { return s.Digest == digest }).Nodes++
		}
		state := n.state(status.Target)
		if state == "" {
			status.Updated++
			continue
		}
		first := cluster.Problem{Reason: state}
		if state == n.report.Reason {
			first.Message = n.report.Message
		}
		problem := element(&status.Problems, first, func(p cluster.Problem) bool { return p.Reason == state })
		if problem.Nodes++; problem.Nodes <= maxExamples {
			problem.Examples = append(problem.Examples, n.Name)
		}
	}
	slices.SortStableFunc(status.Problems, func(a, b cluster.Problem) int { return b.Nodes - a.Nodes })
}

// element returns the first that matches, having added one if none does.
func element[T any](list *[]T, added T, matches func(T) bool) *T {
	i := slices.IndexFunc(*list, matches)
	if i < 0 {
		i, *list = len(*list), append(*list, added)
	}
	return &(*list)[i]
}

func condition(kind string, holds bool, reason, format string, args ...any) cluster.Condition {
	status := map[bool]string{true: "True", false: "False"}[holds]
	return cluster.Condition{Type: kind, Status: status, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func resolvedCondition(r *resolution) cluster.Condition {
	if r.err != nil {
		return condition(conditionResolved, false, reasonFor(r.err, "NotATemplate"), "%s", message(r.err))
	}
	return condition(conditionResolved, true, "Found", "%s names %s", r.ref, digestOf(r.version))
}

func problem(status cluster.TemplateStatus, reasons ...string) (cluster.Problem, bool) {
	for _, p := range status.Problems {
		if slices.Contains(reasons, p.Reason) {
			return p, true
		}
	}
	return cluster.Problem{}, false
}

func readyCondition(status cluster.TemplateStatus, resolved cluster.Condition) cluster.Condition {
	_, rolling := problem(status, reasonWaiting, reasonTrying)
	switch {
	case status.Ready > 0:
		return condition(conditionReady, true, "Serving", "%d of %d nodes serve it", status.Ready, status.Selected)
	case status.Target == "":
		return condition(conditionReady, false, resolved.Reason, "%s", resolved.Message)
	case status.Selected == 0:
		return condition(conditionReady, false, "NoNodeSelected", "no node of the fleet has the labels of its nodeSelector")
	case rolling:
		return condition(conditionReady, false, reasonRollingOut, "no node serves it yet")
	}
	p := status.Problems[0]
	reason := p.Reason
	if reason == reasonDoesNotFit {
		reason = "FitsNoNode"
	}
	return condition(conditionReady, false, reason, "no node serves it. %s: %s", p.Examples[0], cmp.Or(p.Message, p.Reason))
}

func updatedCondition(status cluster.TemplateStatus, nodes []*node, ready cluster.Condition) cluster.Condition {
	_, rolling := problem(status, reasonWaiting, reasonTrying)
	progress := fmt.Sprintf("%d of %d nodes serve %s", status.Updated, status.Selected, status.Digest)
	switch {
	case status.HaltedOn != "":
		halting := nodes[slices.IndexFunc(nodes, func(n *node) bool { return n.Name == status.HaltedOn })]
		return condition(conditionUpdated, false, reasonHalted, "%s. It did not restore on %s: %s", progress, halting.Name, cmp.Or(halting.report.Message, "it is trying again"))
	case rolling:
		return condition(conditionUpdated, false, reasonRollingOut, "%s", progress)
	case status.Ready == 0:
		ready.Type = conditionUpdated
		return ready
	}
	if p, held := problem(status, reasonDenied, reasonUnreachable, reasonNoRoom); held {
		return condition(conditionUpdated, false, p.Reason, "%s. %s: %s", progress, p.Examples[0], p.Message)
	}
	return condition(conditionUpdated, true, "Complete", "%s", progress)
}

// conclude sets the conditions, and returns an event for each that has news.
func conclude(t cluster.Template, status *cluster.TemplateStatus, r *resolution, nodes []*node) (events []cluster.Event) {
	resolved := resolvedCondition(r)
	ready := readyCondition(*status, resolved)
	status.ObservedGeneration, status.Conditions = t.Generation, []cluster.Condition{resolved, ready, updatedCondition(*status, nodes, ready)}
	for i := range status.Conditions {
		c := &status.Conditions[i]
		var old cluster.Condition
		if j := slices.IndexFunc(t.Status.Conditions, func(old cluster.Condition) bool { return old.Type == c.Type }); j >= 0 {
			old = t.Status.Conditions[j]
		}
		if c.ObservedGeneration, c.LastTransitionTime = t.Generation, old.LastTransitionTime; c.Status != old.Status {
			c.LastTransitionTime = time.Now().UTC().Truncate(time.Second)
		}
		news := c.Reason != old.Reason || c.Type == conditionResolved && status.Target != t.Status.Target
		if news && !slices.ContainsFunc(events, func(e cluster.Event) bool { return e.Reason == c.Reason }) {
			events = append(events, cluster.Event{Warning: c.Status == "False" && c.Reason != reasonRollingOut, Reason: c.Reason, Message: c.Message})
		}
	}
	return events
}
