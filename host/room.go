package host

import (
	"cmp"
	"context"
	"slices"

	"github.com/sbxkit/sbxkit/internal/sandbox/room"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/firecracker"
)

// Room returns this host's limits, what the sandboxes of all its processes take,
// and what more it would admit. Use is up to two seconds old. It asks no sandbox,
// so it can be called often.
func (h *Host) Room() (Room, error) {
	if h.brokenConfig != nil {
		return Room{}, h.brokenConfig
	}
	profile, err := platform.HostProfile(h.dirs)
	if err != nil {
		return Room{}, err
	}
	jailed := slices.ContainsFunc(profile.Installed(firecracker.Name), func(info vmm.Info) bool { return info.Jailer != "" })
	return h.node(jailed).Measure(context.Background())
}

func (h *Host) node(jailed bool) *room.Node {
	n := &room.Node{Dirs: h.dirs, Limits: h.limits}
	if jailed {
		n.Jail = &h.config.Jail
	}
	return n
}

func (h *Host) nodeFor(driver vmm.Driver) *room.Node { return h.node(driver.Info().Jailer != "") }

// checkRoom refuses count sandboxes before a download or a capture is spent on them.
func (h *Host) checkRoom(ctx context.Context, driver vmm.Driver, config *snapshotfmt.Config, count int) error {
	if h.brokenConfig != nil { // a misspelt limit must not pass for none
		return h.brokenConfig
	}
	return h.nodeFor(driver).Check(ctx, room.Entry{CPUs: int64(config.Machine.CPUs), Memory: config.Machine.Memory}, count)
}

// overLimits returns given, with what it leaves out taken from the configuration.
func overLimits(configured, given Limits) Limits {
	return Limits{
		Sandboxes: cmp.Or(given.Sandboxes, configured.Sandboxes), CPUs: cmp.Or(given.CPUs, configured.CPUs),
		Memory: cmp.Or(given.Memory, configured.Memory), Disk: cmp.Or(given.Disk, configured.Disk),
		Overcommit: cmp.Or(given.Overcommit, configured.Overcommit),
	}
}
