// Package reboot gives a paused sandbox the memory of a fresh boot on its own disk.
// It is then resumed as any other.
package reboot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/node/overlay"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/internal/vm/kernel"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
	"github.com/sbxkit/sbxkit/vmm"
)

// flushTimeout is how long the old memory gets to write out what it has.
const flushTimeout = time.Minute

type reboot struct {
	*capture.Capture
	dirs     home.Dirs
	id       string
	driver   vmm.Driver
	template *snapshotfmt.Bundle
	// work holds the VMs' files, and disk is the copy that they use.
	work, disk string
	// init says that the start command was process 1 of its own namespace.
	init bool
}

// Paused reboots the sandbox that has this id, and runs its template's start command.
// After an error it is as it was.
func Paused(ctx context.Context, dirs home.Dirs, id string, k *kernel.Kernel) error {
	lock, err := state.LockPaused(ctx, dirs, id)
	if err != nil {
		return err
	}
	defer lock.Close()
	record, err := state.FindPaused(dirs, id)
	if err != nil {
		return err
	}
	r := &reboot{dirs: dirs, id: id}
	if r.Capture, err = capture.Read(record.Dir); err != nil {
		return err
	}
	if r.Options.State != "" || r.Config.Sandbox.Project {
		return errkind.Mark(errors.New("a sandbox with a project or a state volume cannot be rebooted"), errkind.ErrRefused)
	}
	if r.driver, err = platform.Driver(record.Driver); err != nil {
		return err
	}
	templateDir, _ := capture.TemplateDir(r.Dir) // a pause always has one
	r.template = snapshotfmt.BundleIn(templateDir, r.Template.Config)
	work, err := capture.NewTemp(dirs)
	if err != nil {
		return err
	}
	defer work.Close()
	r.work, r.disk = work.Dir, work.Dir+"/disk"
	if err := sparse.Copy(r.disk, r.Bundle().Scratch); err != nil {
		return err
	}
	// Memory that no longer runs is a reason to reboot, with the disk as after a crash.
	_ = r.flush(ctx)
	booted, err := r.boot(ctx, k)
	if err != nil {
		return fmt.Errorf("booting: %w", err)
	}
	return r.replace(booted)
}

// flush lets the old memory end in good order, since the disk has no journal and
// its last writes are still in the guest's cache.
func (r *reboot) flush(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()
	bundle := r.Bundle()
	view, err := overlay.Open(ctx, overlay.Spec{Dir: r.dirs.Views() + "/" + machine.NewID(), Base: r.template.Memory, Pages: bundle.Memory, Changed: r.Changed})
	if err != nil {
		return err
	}
	defer view.Close()
	bundle.Memory, bundle.Rootfs = view.Path, r.template.Rootfs
	dir, err := os.MkdirTemp(r.work, "")
	if err != nil {
		return err
	}
	spec, err := machine.RestoreSpec(machine.NewID(), dir, bundle, r.disk)
	if err != nil {
		return err
	}
	process, err := machine.Launch(r.driver, spec)
	if err != nil {
		return err
	}
	m := machine.Own(r.driver, process, nil)
	defer m.Close()
	if err := m.Connect(ctx); err != nil {
		return err
	}
	table, _ := m.Guest.Processes(ctx) // the flush fails too
	for _, p := range table {
		r.init = r.init || p.Exec.Service && p.Exec.Init
	}
	return m.Guest.Flush(ctx, 0, 0)
}

func (r *reboot) boot(ctx context.Context, k *kernel.Kernel) (_ *snapshotfmt.Bundle, err error) {
	config := r.Config
	spec := boot.Spec{
		Driver: r.driver, Kernel: k, Rootfs: r.template.Rootfs, Scratch: r.disk, Volumes: config.Process.Volumes,
		CPUs: config.Machine.CPUs, Memory: config.Machine.Memory, Disk: config.Machine.Disk, Shm: config.Machine.Shm,
		// The image ends with modules, which are those of the kernel that it was built with.
		Library: k.Digest == r.Template.Config.Provenance.KernelDigest,
	}
	if spec.Dir, err = os.MkdirTemp(r.work, ""); err != nil {
		return nil, err
	}
	m, err := boot.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	if err := m.Guest.Renew(ctx, r.id); err != nil {
		return nil, m.Explain(err)
	}
	if start := config.Start; start != nil {
		following, leave := context.WithCancel(ctx)
		defer leave()
		// Whether it starts is for its owner to see, who may have removed it.
		_, _ = m.Guest.Exec(following, guest.Command{
			Argv: start.Argv, User: cmp.Or(start.User, config.Process.User), Env: config.Process.Env, Dir: config.Process.Workdir,
			Detach: true, Service: true, Init: r.init, Started: func(int) { leave() },
		})
	}
	return m.Snapshot(ctx)
}

// replace swaps the paused sandbox for one with the booted files, in one step.
func (r *reboot) replace(booted *snapshotfmt.Bundle) error {
	temp, err := capture.NewTemp(r.dirs)
	if err != nil {
		return err
	}
	defer temp.Close()
	c, err := r.Link(temp.Dir)
	if err != nil {
		return err
	}
	// Where neither memory has data, both read as zeros.
	if c.Changed, err = dataOf(booted.Memory, r.template.Memory); err != nil {
		return err
	}
	c.Config.Platform, c.Config.Agent = booted.Config.Platform, booted.Config.Agent
	files := c.Bundle()
	err = errors.Join(os.Rename(booted.Memory, files.Memory), os.Rename(booted.VMState, files.VMState), os.Rename(booted.Scratch, files.Scratch))
	for _, step := range []func() error{c.Write, c.Flush} {
		if err == nil {
			err = step()
		}
	}
	if err != nil {
		return err
	}
	if err := unix.Renameat2(unix.AT_FDCWD, c.Dir, unix.AT_FDCWD, r.Dir, unix.RENAME_EXCHANGE); err != nil {
		return &os.LinkError{Op: "exchange", Old: c.Dir, New: r.Dir, Err: err}
	}
	return atomicfile.Flush(r.dirs.Paused())
}

func dataOf(paths ...string) (all []sparse.Range, _ error) {
	for _, path := range paths {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		for r, err := range sparse.Data(f) {
			if err != nil {
				return nil, err
			}
			all = append(all, r)
		}
	}
	return sparse.Union(all, 0), nil
}
