package machine

import (
	"fmt"
	"slices"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// RestoreSpec describes a clone of bundle that writes to its own copy of the
// scratch disk. Its other drives are placeholders.
func RestoreSpec(id, dir string, bundle snapshotfmt.Bundle, scratch string) (vmm.Spec, error) {
	if protocol := bundle.Config.Agent.Protocol; protocol > wire.Protocol {
		return vmm.Spec{}, fmt.Errorf("the template's agent speaks protocol %d and this host only up to %d: upgrade sbxkit here", protocol, wire.Protocol)
	}
	spec := Spec(id, dir, bundle.Config.Machine, map[string]string{snapshotfmt.RoleRootfs: bundle.Rootfs, snapshotfmt.RoleScratch: scratch})
	spec.Restore = &vmm.Restore{Memory: bundle.Memory, State: bundle.VMState}
	spec.Restore.TrackChanges = slices.Contains(bundle.Config.Agent.Capabilities, wire.OpHold.String())
	return spec, nil
}

// Spec describes a VM with the given file behind each role's drive.
func Spec(id, dir string, hardware snapshotfmt.Machine, files map[string]string) vmm.Spec {
	spec := vmm.Spec{ID: id, Dir: dir, CPUs: hardware.CPUs, Memory: hardware.Memory}
	for _, d := range hardware.Drives {
		// A template does not get to make writable what clones share.
		shared := d.Role == snapshotfmt.RoleRootfs || d.Role == snapshotfmt.RoleProject
		spec.Drives = append(spec.Drives, vmm.Drive{ID: d.Role, Path: files[d.Role], ReadOnly: d.ReadOnly || shared, Durable: d.Durable})
	}
	return spec
}
