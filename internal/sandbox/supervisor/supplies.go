package supervisor

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/project"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// supplies are the host's side of a claim: ports, drives and secrets.
type supplies struct {
	group          errgroup.Group
	project, state string
	secrets        []wire.File
}

// gather starts to collect what o asks for.
func (s *supervisor) gather(o Options) *supplies {
	got, owner := &supplies{secrets: make([]wire.File, len(o.Secrets))}, s.spec.Bundle.Config.Process
	got.group.Go(func() error {
		for _, port := range o.Ports {
			if _, err := s.forward(port); err != nil {
				return err
			}
		}
		return nil
	})
	if o.AuditLog != "" {
		got.group.Go(func() error {
			if _, err := s.auditLog(o.AuditLog).Write(nil); err != nil {
				return fmt.Errorf("opening the audit log: %w", err)
			}
			return nil
		})
	}
	if o.Project != "" {
		got.group.Go(func() error {
			dirs := s.spec.Dirs
			drive, err := project.Drive(s.ctx, dirs.Projects(), o.Project, project.Options{
				AllowHome: o.AllowHome, UID: owner.UID, GID: owner.GID,
				Exclude: []string{dirs.Data, dirs.Cache, dirs.Config}, // or it could show other volumes
			})
			if err == nil {
				s.hold(drive.Hold)
				got.project = drive.Path
			}
			return err
		})
	}
	if o.State != "" {
		got.group.Go(func() error {
			v, err := volume.Open(s.spec.Dirs.Volumes(), o.State, o.StateSize)
			if err == nil {
				s.hold(v.Lock)
				got.state = v.Path
			}
			return err
		})
	}
	for i, spec := range o.Secrets {
		got.group.Go(func() error {
			value, err := spec.Fetch(s.ctx)
			got.secrets[i] = s.secretFile(spec.ID, value)
			return err
		})
	}
	return got
}

// attachAll waits for the supplies and attaches the drives. It returns what the
// guest must then do, or nil.
func (s *supervisor) attachAll(o Options, got *supplies) (*wire.Prepare, error) {
	if err := got.group.Wait(); err != nil {
		return nil, err
	}
	if got.project == "" && got.state == "" && len(got.secrets) == 0 {
		return nil, nil
	}
	owner, request := s.spec.Bundle.Config.Process, &wire.Prepare{Files: got.secrets}
	for _, d := range []struct {
		role, path string
		mount      wire.Mount
	}{
		{snapshotfmt.RoleProject, got.project, wire.Mount{Target: wire.ProjectDir, ReadOnly: !o.ProjectWritable, Overlay: o.ProjectWritable}},
		{snapshotfmt.RoleState, got.state, wire.Mount{Target: wire.StateDir, UID: owner.UID, GID: owner.GID}},
	} {
		if d.path == "" {
			continue
		}
		err := s.step("the VMM did not take the "+d.role+" drive", func(ctx context.Context) (err error) {
			d.mount.Device, err = s.attach(ctx, d.role, d.path)
			return err
		})
		if err != nil {
			return nil, err
		}
		request.Mounts = append(request.Mounts, d.mount)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hasState = got.state != ""
	return request, nil
}

// furnish has the guest mount its drives and write its secrets. Every command,
// copy and connection waits for that, so a start need not: the time passes while
// its caller gets to the first command. If it fails, the sandbox does.
func (s *supervisor) furnish(request *wire.Prepare, secrets []secret.Spec) {
	if request != nil {
		err := s.step("the guest did not take them", func(ctx context.Context) error {
			return s.machine.Explain(s.machine.Guest.Prepare(ctx, *request))
		})
		if err != nil {
			s.stop(fmt.Errorf("giving the guest its project, state volume and secrets: %w", err))
			return
		}
	}
	close(s.furnished)
	for _, spec := range secrets {
		go secret.Keep(s.ctx, spec, secretSink{s}, logging.New(s.logf))
	}
}

func (s *supervisor) awaitFurnished() error {
	select {
	case <-s.furnished:
		return nil
	case <-s.ctx.Done():
		return wire.ErrClosed
	}
}

// attach returns the device at which the guest sees the file.
func (s *supervisor) attach(ctx context.Context, role, path string) (string, error) {
	for _, drive := range s.spec.Bundle.Config.Machine.Drives {
		if drive.Role == role {
			return drive.Device, s.machine.Attach(ctx, role, path)
		}
	}
	return "", fmt.Errorf("the template has no %s drive: build it again with this release", role)
}
