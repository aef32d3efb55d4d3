// Package firecracker drives Firecracker 1.15 and later, under its jailer or not.
//
// Every path that Firecracker is given is relative to its working directory,
// because a snapshot keeps them. A clone is restored by putting its own files
// under the same names in its own directory.
package firecracker

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// Name is this VMM's name in vmm.Info.
const Name = "firecracker"

// Names in a VM's Dir.
const workDir = "vmm" // Firecracker's working directory, or a link to its jail

// Names in the working directory.
const (
	apiSocket   = "api.sock"
	vsockSocket = "vsock.sock"
	kernelFile  = "kernel"
	initrdFile  = "initrd"
	memoryFile  = "memory"
	stateFile   = "vmstate"
)

func driveFile(id string) string { return id + ".ext4" }

// Probe asks the Firecracker at path for its versions, and refuses one that is
// too old or known to be bad. Call it only on a host that can run KVM guests.
func Probe(ctx context.Context, path string) (vmm.Info, error) {
	version, err := askVersion(ctx, path, "--version")
	switch {
	case err != nil:
		return vmm.Info{}, err
	case version.Before(1, 15, 0):
		return vmm.Info{}, fmt.Errorf("%s is Firecracker %s: install 1.15 or later", path, version)
	case version == release.Version{1, 16, 0}:
		return vmm.Info{}, fmt.Errorf("%s is Firecracker 1.16.0, known to be bad: vsock can hang after a restore. Install 1.16.1, which reads the same snapshots", path)
	}
	format, err := askVersion(ctx, path, "--snapshot-version")
	return vmm.Info{Name: Name, Path: path, Version: version.String(), SnapshotVersion: format.String()}, err
}

// CheckSnapshots says why a Firecracker that Probe takes should make no new
// snapshots, or returns nil if it may.
func CheckSnapshots(info vmm.Info) error {
	if version, _ := release.Parse(info.Version); version.Before(1, 16, 1) {
		return fmt.Errorf("the snapshots of Firecracker %s lack a CPU register, so that their guests can crash on newer host kernels: "+
			"install 1.16.1 or later beside it, and build templates with that", version)
	}
	return nil
}

func askVersion(ctx context.Context, path, flag string) (release.Version, error) {
	out, err := exec.CommandContext(ctx, path, flag).Output()
	if err != nil {
		return release.Version{}, fmt.Errorf("running %s %s: %w", path, flag, err)
	}
	for word := range strings.FieldsSeq(string(out)) {
		if version, ok := release.Parse(word); ok {
			return version, nil
		}
	}
	return release.Version{}, fmt.Errorf("%s %s printed no version", path, flag)
}

type driver struct{ info vmm.Info }

// New returns a driver for the Firecracker that info describes.
func New(info vmm.Info) vmm.Driver { return &driver{info} }

func (d *driver) Info() vmm.Info { return d.info }

func (d *driver) Launch(spec vmm.Spec, files vmm.Files) (int, error) {
	pid, err := d.launch(spec, files)
	if err != nil {
		return 0, fmt.Errorf("starting Firecracker: %w", err)
	}
	return pid, nil
}

func (d *driver) launch(spec vmm.Spec, files vmm.Files) (pid int, err error) {
	if spec, err = launch.Resolve(spec); err != nil {
		return 0, err
	}
	args := []string{"--api-sock", apiSocket, "--level", "Warning"}
	if d.info.Jailer != "" {
		pid, err = d.launchJailed(spec, files, args)
	} else {
		cmd := exec.Command(d.info.Path, args...)
		cmd.Dir = filepath.Join(spec.Dir, workDir)
		if err = os.Mkdir(cmd.Dir, 0o700); err == nil {
			pid, err = launch.Start(cmd, files)
		}
	}
	if err != nil {
		return 0, err
	}
	// Connect, which may be in another process, has to notice an early end.
	return pid, launch.RecordPID(spec.Dir, pid)
}

func (d *driver) Release(spec vmm.Spec) error {
	if d.info.Jailer == "" || !launch.IsName(spec.ID) || CheckCgroups() != nil {
		return nil
	}
	defer d.cgroups().removeAbandoned()
	return d.cgroups().remove(spec.ID)
}

// KilledForMemory implements vmm.MemoryReporter.
func (d *driver) KilledForMemory(spec vmm.Spec) bool {
	return d.info.Jailer != "" && launch.IsName(spec.ID) && d.cgroups().sawOOMKill(spec.ID)
}
