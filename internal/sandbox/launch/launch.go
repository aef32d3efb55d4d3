// Package launch starts a sandbox's VMM and its supervisor.
package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/node/scratch"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/room"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/sandbox/supervisor"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Spec says what to restore.
type Spec = control.Spec

// Start restores a sandbox and returns when it is ready. It ends with this
// process, however that ends, unless it is detached. The caller may close
// spec.Hold and spec.Watch afterwards.
func Start(ctx context.Context, spec Spec) (*control.Client, error) {
	h := control.Handover{Spec: spec, VMM: spec.Driver.Info(), Watched: spec.Watch != nil, Counted: spec.Node != nil, Tethered: spec.Options.Ephemeral, Watch: control.Stopwatch{Last: time.Now()}}
	if !spec.Began.IsZero() {
		h.Watch.Last = spec.Began
		h.Watch.Lap("template")
	}
	dir, err := state.Create(spec.Dirs, spec.Resume)
	if err != nil {
		return nil, err
	}
	exited := make(chan struct{})
	id := filepath.Base(dir.Name())
	var socket *os.File
	if err = admit(ctx, &spec, id); err == nil {
		socket, err = launch(&h, dir, exited)
	}
	if err != nil {
		if !errors.Is(err, sandbox.ErrNoRoom) {
			err = diskspace.Explain(err, spec.Dirs.Data, spec.Dirs.Cache)
		}
		if h.Counted {
			room.Leave(spec.Dirs, id)
		}
		return nil, errors.Join(err, state.Record{Info: sandbox.Info{ID: id}, Dir: dir.Name()}.End(spec.Dirs), dir.Close())
	}
	_ = dir.Close() // the supervisor holds the lock now
	return control.Hand(ctx, &h, socket, exited)
}

func admit(ctx context.Context, spec *Spec, id string) error {
	switch {
	case spec.Node == nil:
		return nil
	case spec.Refill:
		return spec.Node.Refill(ctx, spec.Needs(id))
	}
	return spec.Node.Admit(ctx, spec.Needs(id), func(other string) { control.Yield(ctx, spec.Dirs, other) })
}

// launch starts the VMM and then, while that loads, the supervisor. It returns
// the socket to the supervisor, and closes exited when that process has.
func launch(h *control.Handover, dir *os.File, exited chan<- struct{}) (*os.File, error) {
	spec, disk := &h.Spec, state.Disk(h.Spec.Dirs, filepath.Base(dir.Name()))
	err := inherit(spec, filepath.Join(dir.Name(), state.OriginDir))
	if err != nil {
		return nil, err
	}
	if h.VM, err = machine.RestoreSpec(filepath.Base(dir.Name()), dir.Name(), spec.Bundle, disk); err != nil {
		return nil, err
	}
	h.VM.Restore.SmallPages = spec.SmallPages
	// Drives that the guest has mounted must be there before it runs.
	mounted := map[string]string{snapshotfmt.RoleProject: spec.Bundle.Project}
	if !spec.VolumeTime.IsZero() {
		mounted[snapshotfmt.RoleState] = volume.Path(spec.Dirs.Volumes(), spec.Options.State)
	}
	for i, drive := range h.VM.Drives {
		h.VM.Drives[i].Path = cmp.Or(drive.Path, mounted[drive.ID])
	}
	if err := cmp.Or(os.MkdirAll(filepath.Dir(disk), 0o700), scratch.Take(spec.SpareDir, spec.Bundle.Scratch, disk)); err != nil {
		return nil, err
	}
	h.Watch.Lap("disk")
	vm, err := machine.Launch(spec.Driver, h.VM)
	if err != nil {
		return nil, err
	}
	h.VMMPID = vm.PID
	h.Watch.Lap("launch")
	socket, err := spawn(spec, vm, dir, exited)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("starting the supervisor: %w", err), machine.Own(spec.Driver, vm, nil).Close())
	}
	_, _ = vm.Lifeline.Close(), vm.Output.Close() // the supervisor has them
	return socket, nil
}

// inherit gives a forked or resumed sandbox its own names for its parent's files,
// so that it outlives them.
func inherit(spec *Spec, origin string) error {
	if spec.Parent == nil {
		return nil
	}
	own, err := spec.Parent.Link(origin)
	if err != nil {
		return err
	}
	files := own.Bundle()
	spec.Inherits = true
	spec.Bundle.VMState, spec.Bundle.Project = files.VMState, files.Project
	if dir, ok := capture.TemplateDir(origin); ok {
		spec.Bundle.Rootfs = filepath.Join(dir, snapshotfmt.FileRootfs)
	}
	// The sandbox gets a copy of the disk, and never needs this one again.
	return os.Remove(files.Scratch)
}

func spawn(spec *Spec, vm *machine.Process, dir *os.File, exited chan<- struct{}) (*os.File, error) {
	log, err := os.Create(filepath.Join(dir.Name(), state.LogFile))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	near, far := os.NewFile(uintptr(fds[0]), "supervisor"), os.NewFile(uintptr(fds[1]), "launcher")
	defer far.Close()

	cmd := reexec.Command(supervisor.ProcessName, filepath.Base(dir.Name()))
	cmd.Path, cmd.Env, cmd.Dir, cmd.Stderr = cmp.Or(spec.Executable, cmd.Path), environment(), "/", log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// Every slot is filled, so that the runtime there takes none of their numbers.
	cmd.ExtraFiles = []*os.File{far, vm.Lifeline, vm.Output, dir, cmp.Or(spec.Hold, log), cmp.Or(spec.Watch, log)}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, near.Close())
	}
	go func() {
		_ = cmd.Wait() // a failure is in the sandbox's record
		close(exited)
	}()
	return near, nil
}

// environment keeps the caller's credentials from the process that parses a
// guest's packets. A secret's command brings its own.
func environment() []string {
	kept := []string{"PATH", "HOME", "LD_LIBRARY_PATH", "GORACE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"}
	return slices.DeleteFunc(os.Environ(), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		return !slices.Contains(kept, strings.ToUpper(name))
	})
}
