//go:build soak

package campaign

import "testing"

func TestSoakFaults(t *testing.T) {
	const worlds = 257
	tally := run(t, worlds, 30)
	if t.Failed() {
		return
	}
	if tally.worlds < worlds {
		t.Skipf("-run picked %d of %d worlds, too few to judge what they covered", tally.worlds, worlds)
	}
	if tally.schedules < 10_000 {
		t.Errorf("%d schedules ran, and not 10,000: lazy starts need FUSE", tally.schedules)
	}
	if tally.disks == 0 {
		t.Fatal("no disk could be filled: allow user namespaces")
	}
	for _, job := range jobKinds {
		for _, trouble := range []string{network, killed, fullDisk} {
			harmless := job == gc && trouble == network || trouble == fullDisk && (freesSpace(job) || job == lazy)
			if tally.stopped[job+" "+trouble] == 0 && !harmless {
				t.Errorf("no %s was ever stopped by %s", job, trouble)
			}
		}
	}
}
