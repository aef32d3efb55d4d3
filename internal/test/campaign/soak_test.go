//go:build soak

package campaign

import "testing"

func TestSoakFaults(t *testing.T) {
	tally := run(t, 255, 30)
	if t.Failed() || tally.schedules < 10_000 { // some worlds were picked by -run
		return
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
