// Package qemu drives QEMU's microvm machine, on KVM or in software emulation.
// Emulation is for development: it is no security boundary.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/release"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// Name is this VMM's name in vmm.Info.
const Name = "qemu"

// Files in a VM's directory.
const (
	monitorSocket = "qmp.sock"
	agentSocket   = "agent.sock"
	memoryFile    = "qemu.memory"
	stateFile     = "qemu.state"
	pagesPipe     = "qemu.pages"
)

// The descriptors that QEMU inherits.
const (
	monitorFD = 3 + iota
	agentFD
	stateFD
)

// Program returns the name of the QEMU that runs this machine's architecture.
func Program() string {
	if runtime.GOARCH == "arm64" {
		return "qemu-system-aarch64"
	}
	return "qemu-system-x86_64"
}

// Probe asks the QEMU at path for its version. The result is set to emulate:
// clear Emulated only on a host that is known to run KVM guests.
func Probe(ctx context.Context, path string) (vmm.Info, error) {
	out, err := exec.CommandContext(ctx, path, "-version").Output()
	if err != nil {
		return vmm.Info{}, fmt.Errorf("running %s -version: %w", path, err)
	}
	_, text, _ := strings.Cut(string(out), " version ")
	version, ok := release.Parse(text)
	if !ok {
		return vmm.Info{}, fmt.Errorf("%s does not report a QEMU version", path)
	}
	if version.Before(6, 2, 0) {
		return vmm.Info{}, fmt.Errorf("%s is QEMU %s: install 6.2 or later", path, version)
	}
	// The microvm machine is not versioned, so only one series can load its state.
	return vmm.Info{Name: Name, Path: path, Version: version.String(), SnapshotVersion: version.Series(), Emulated: true}, nil
}

type driver struct {
	info    vmm.Info
	version release.Version
}

// New returns a driver for the QEMU that info describes.
func New(info vmm.Info) vmm.Driver {
	version, _ := release.Parse(info.Version)
	return &driver{info, version}
}

func (d *driver) Info() vmm.Info { return d.info }

func (d *driver) Release(vmm.Spec) error { return nil }

func (d *driver) Launch(spec vmm.Spec, files vmm.Files) (int, error) {
	pid, err := d.launch(spec, files)
	if err == nil && launch.CheckCapture(spec) == nil {
		err = launch.RecordPID(spec.Dir, pid) // a capture reads its memory
	}
	if err != nil {
		return 0, fmt.Errorf("starting QEMU: %w", err)
	}
	return pid, nil
}

func (d *driver) launch(spec vmm.Spec, files vmm.Files) (int, error) {
	spec, err := launch.Resolve(spec)
	if err != nil {
		return 0, err
	}
	if spec.Boot != nil && spec.Boot.CPUTemplate != "" {
		return 0, errors.New("only Firecracker has CPU templates: remove the template, or use --vmm firecracker")
	}
	cmd := exec.Command(d.info.Path, d.arguments(spec)...)
	cmd.Dir = spec.Dir
	defer func() {
		for _, f := range cmd.ExtraFiles {
			f.Close()
		}
	}()
	// The sockets listen before QEMU runs, so Connect never has to poll.
	for _, name := range []string{monitorSocket, agentSocket} {
		socket, err := launch.Listen(filepath.Join(spec.Dir, name))
		if err != nil {
			return 0, err
		}
		cmd.ExtraFiles = append(cmd.ExtraFiles, socket)
	}
	start := func() (int, error) { return launch.Start(cmd, files) }
	if spec.Boot != nil {
		return start()
	}
	state, err := os.Open(spec.Restore.State)
	if err != nil {
		return 0, err
	}
	cmd.ExtraFiles = append(cmd.ExtraFiles, state)
	if spec.Restore.SmallPages || onFUSE(spec.Restore.Memory) {
		return withHugePagesOnlyFor(noMapping, start)
	}
	return withHugePagesOnlyFor(spec.Memory, start)
}

// migratesToFiles reports whether QEMU has the file: scheme, which replaces fd:
// for plain files.
func (d *driver) migratesToFiles() bool { return !d.version.Before(8, 2, 0) }
