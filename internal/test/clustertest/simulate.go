package clustertest

import (
	"context"
	"sync/atomic"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
)

// Simulate is a node with no sandboxes, until ctx ends. It joins and reports as a real
// one does, and at once serves each version that restores accepts.
func Simulate(ctx context.Context, c *cluster.Cluster, name string, describe func(*cluster.Member), restores func(version string) bool) error {
	var reports atomic.Pointer[map[string]cluster.Report]
	reports.Store(new(map[string]cluster.Report))
	node, err := cluster.Join(ctx, c, name, func(m *cluster.Member) {
		m.Templates = *reports.Load()
		describe(m)
	})
	if err != nil {
		return err
	}
	assignments, err := cluster.WatchOne(ctx, c.Assignments, name)
	if err != nil {
		return err
	}
	assignments.Listen(func(_ string, assignment *cluster.Assignment) {
		if assignment == nil {
			return
		}
		next := map[string]cluster.Report{}
		for template, want := range assignment.Templates {
			report := cluster.Report{Version: want.Version, Memory: 512 << 20, Idle: want.Pool}
			if !restores(want.Version) {
				report.Version, report.Failed, report.Reason, report.Message = want.Fallback, want.Version, "DoesNotRestore", "it is bad"
			}
			next[template] = report
		}
		reports.Store(&next)
		node.PublishSoon()
	})
	return nil
}
