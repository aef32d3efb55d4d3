package supervisor

import (
	"errors"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/sandbox"
)

var yield = control.Request{Method: control.MethodYield}

func TestAWaitingSandboxGivesWayWithNoRecord(t *testing.T) {
	withRig(t, func(r *rig) {
		r.spec.Warm = true
		r.answered(r.begin(sandbox.StartOptions{}), "")
		waiting := r.request(control.Request{Method: control.MethodWait})
		r.answered(r.request(yield), "")
		r.answered(waiting, "gave way")
		if _, err := state.Failure(r.spec.Dirs, r.record.ID); err == nil || !errors.Is(waiting.err, sandbox.ErrNoRoom) {
			t.Errorf("it is listed as failed, or its pool was told %v", waiting.err)
		}
	})
}

func TestAClaimedSandboxDoesNotGiveWay(t *testing.T) {
	withRig(t, func(r *rig) {
		r.spec.Warm = true
		r.answered(r.begin(sandbox.StartOptions{}), "")
		r.answered(r.request(control.Request{Method: control.MethodClaim}), "")
		r.answered(r.request(yield), "in use")
		r.is(running, sandbox.StateRunning)
	})
}

func TestDiskGuardBlamesOnlyGrowthOnALowDisk(t *testing.T) {
	type look struct{ held, free int64 } // in MiB
	for name, c := range map[string]struct {
		looks []look
		stops bool
	}{
		"large, with room":             {[]look{{0, 9000}, {7000, 2000}, {7900, 1100}}, false},
		"large, beside one that fills": {[]look{{7000, 2000}, {7001, 500}, {7003, 1}}, false},
		"has stopped growing":          {[]look{{0, 900}, {400, 500}, {400, 10}}, false},
		"leaves more than it takes":    {[]look{{0, 100}, {49, 51}}, false},
		"fills a large disk":           {[]look{{0, 9000}, {7900, 1100}, {8500, 500}}, true},
		"fills a small disk":           {[]look{{0, 100}, {30, 70}, {51, 49}}, true},
	} {
		var now look
		g := diskGuard{measure: func() (int64, int64, bool) { return now.held * units.MiB, now.free * units.MiB, true }}
		for i := range c.looks {
			now = c.looks[i]
			next, err := g.look()
			if want := c.stops && i == len(c.looks)-1; want != errors.Is(err, errFilling) || err == nil && next < shortestLook {
				t.Errorf("%s, at %v: look again in %v, %v", name, now, next, err)
			}
		}
	}
}
