package control

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

const canInject = "inject"

// Capabilities lists what this build's supervisor knows.
func Capabilities() []string {
	return append(wire.Capabilities(), MethodUpdate, MethodStats, MethodSave, MethodYield, canInject)
}

// firstRelease is what a supervisor knows that lists nothing.
var firstRelease = []string{"exec", "dial", "export", "import", "lookup", "prepare"}

// require refuses what the sandbox's supervisor would not do, or only in part.
func (c *Client) require(needs ...string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, need := range needs {
		if c.record.Cause == "" && c.record.State != sandbox.StatePaused && !slices.Contains(c.record.Capabilities, need) && !slices.Contains(firstRelease, need) {
			return errkind.Mark(fmt.Errorf("this sandbox was started by an older release, which cannot do %q: start another", need), errkind.ErrRefused)
		}
	}
	return nil
}

// RequireOfAgent refuses what a template's agent would not do, or only in part.
func RequireOfAgent(agent snapshotfmt.Agent, needs ...string) error {
	for _, need := range needs {
		if !slices.Contains(agent.Capabilities, need) {
			return errkind.Mark(fmt.Errorf("this template's agent cannot do %q: build the template again with this release", need), errors.Join(errkind.ErrRefused, syscall.ENOSYS))
		}
	}
	return nil
}
