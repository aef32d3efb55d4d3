package github_test

import (
	"os/exec"
	"testing"
)

func TestWorkflowPassesActionlint(t *testing.T) {
	if _, err := exec.LookPath("actionlint"); err != nil {
		t.Skip("actionlint is not installed")
	}
	if out, err := exec.Command("actionlint", "nightly.yml").CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
