// Package provision gives a sandbox what its user asked for: ports, drives,
// secrets and a network.
package provision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/project"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Guest is the VM that is provisioned.
type Guest interface {
	// Attach puts a file behind the drive that has the given role.
	Attach(ctx context.Context, role, path string) error
	Prepare(ctx context.Context, p wire.Prepare) error
	ReadFile(ctx context.Context, name string, limit int64) ([]byte, error)
	ServeNetwork(config egress.Config) error
	// Dial waits until the sandbox takes connections.
	Dial(ctx context.Context, port int) (wire.Conn, error)
}

// Resources are what one sandbox holds of the host. Acquire, Attach and Deliver
// are called in that order; the rest is safe for concurrent use.
type Resources struct {
	Dirs   home.Dirs
	ID     string
	Config *snapshotfmt.Config
	Guest  Guest
	Log    *slog.Logger
	// Secrets has every value that the guest was given, or that was injected for it.
	Secrets redact.History
	// Network changes and measures the guest's.
	Network egress.Control
	// VolumeTime is set if the guest has its state volume mounted already, and
	// says when that was last written.
	VolumeTime time.Time
	// Jailed says that the VMM is.
	Jailed bool

	options        sandbox.StartOptions
	acquiring      errgroup.Group
	ports          []sandbox.Port
	project, state string
	projectFile    *os.File
	request        wire.Prepare
	injection      *Injection

	mu        sync.Mutex
	held      []io.Closer
	listeners map[string]func() // each closes one, by its address

	authorities  inject.Authorities
	trustEnv     []string
	hasInjected  bool
	stopRenewing func()

	// inGuest are the secrets' files. Withdraw keeps the lock until they are back.
	delivering sync.Mutex
	inGuest    map[string]wire.File
	// trusted are the CAs that the guest was last given.
	trusted []byte
}

// Acquire starts to collect the host's side of what o asks for.
func (r *Resources) Acquire(ctx context.Context, o sandbox.StartOptions) {
	r.options, r.request.Files = o, make([]wire.File, len(o.Secrets))
	r.acquiring.Go(func() error {
		for _, port := range o.Ports {
			opened, err := r.Forward(ctx, port)
			if err != nil {
				return err
			}
			r.ports = append(r.ports, opened)
		}
		if o.AuditLog != "" {
			if _, err := r.auditLog().Write(nil); err != nil {
				return errkind.Mark(fmt.Errorf("opening the audit log: %w", err), errkind.ErrRefused)
			}
		}
		return nil
	})
	if o.Name != "" {
		r.acquiring.Go(func() error { return state.TakeName(r.Dirs, r.ID, o.Name) })
	}
	if o.Project != "" {
		r.acquiring.Go(func() error {
			if r.Config.Sandbox != nil && r.Config.Sandbox.Project {
				return refusal(errors.New("it was saved with a project mounted, and cannot take another"))
			}
			drive, err := project.Drive(ctx, r.Dirs.Projects(), o.Project, project.Options{
				AllowHome: o.AllowHome, UID: r.Config.Process.UID, GID: r.Config.Process.GID,
				Exclude: []string{r.Dirs.Data, r.Dirs.Cache, r.Dirs.Config}, // or it could show other volumes
			})
			if err == nil {
				r.Hold(drive.Hold)
				r.project, r.projectFile = drive.Path, drive.Hold
			}
			return refusal(err)
		})
	}
	if o.State != "" {
		r.acquiring.Go(func() error {
			v, err := volume.Open(r.Dirs.Volumes(), o.State, o.StateSize)
			if err != nil {
				return refusal(err)
			}
			if r.Hold(v.Lock); r.VolumeTime.IsZero() {
				r.state = v.Path
			} else if info, err := v.Lock.Stat(); err != nil || !info.ModTime().Equal(r.VolumeTime) {
				return refusal(fmt.Errorf("state volume %s has changed since the pause, and the paused memory would damage it: stop this sandbox, and start another with the volume", o.State))
			}
			return state.CheckVolume(r.Dirs, o.State, r.ID)
		})
	}
	if len(o.Inject) > 0 {
		r.acquiring.Go(func() (err error) {
			r.injection, err = r.fetchInjection(ctx, o.Inject)
			return err
		})
	}
	for i, s := range o.Secrets {
		r.acquiring.Go(func() error {
			value, err := secret.Spec(s).Fetch(ctx)
			r.request.Files[i] = r.secretFile(s.ID, value)
			return errkind.Mark(err, errkind.ErrRefused)
		})
	}
}

// refusal marks what is the caller's to mend, as a project or a size past its limit is.
func refusal(err error) error {
	if _, ours := errors.AsType[syscall.Errno](err); ours || errors.Is(err, context.Canceled) {
		return err
	}
	return errkind.Mark(err, errkind.ErrRefused)
}

// Acquired waits for Acquire.
func (r *Resources) Acquired() error { return r.acquiring.Wait() }

// Attach waits for Acquire, gives the VM its drives and its network, and returns
// the ports that were opened.
func (r *Resources) Attach(ctx context.Context) ([]sandbox.Port, error) {
	if err := r.acquiring.Wait(); err != nil {
		return nil, err
	}
	owner, writable := r.Config.Process, r.options.ProjectWritable
	err := cmp.Or(
		r.attach(ctx, snapshotfmt.RoleProject, r.project, wire.Mount{Target: wire.ProjectDir, ReadOnly: !writable, Overlay: writable}),
		r.attach(ctx, snapshotfmt.RoleState, r.state, wire.Mount{Target: wire.StateDir, UID: owner.UID, GID: owner.GID}))
	if err != nil {
		return nil, err
	}
	if r.injection != nil {
		r.Inject(ctx, r.injection)
	}
	return r.ports, r.Guest.ServeNetwork(egress.Config{
		Policy: policy.Policy{Allow: r.options.Allow}, Audit: r.auditLog(), Sandbox: r.ID, Control: &r.Network, Confine: r.confine,
	})
}

func (r *Resources) attach(ctx context.Context, role, path string, mount wire.Mount) error {
	if path == "" {
		return nil
	}
	for _, drive := range r.Config.Machine.Drives {
		if drive.Role == role {
			mount.Device = drive.Device
			r.request.Mounts = append(r.request.Mounts, mount)
			return r.Guest.Attach(ctx, role, path)
		}
	}
	return errkind.Mark(fmt.Errorf("the template has no %s drive: build it again with this release", role), errkind.ErrRefused)
}

// Undelivered reports whether the guest has drives to mount or secrets to write.
func (r *Resources) Undelivered() bool { return len(r.request.Mounts)+len(r.request.Files) > 0 }

// Deliver has the guest do that and trust the sandbox's CA, and renews the secrets until ctx ends.
func (r *Resources) Deliver(ctx context.Context) error {
	if r.Undelivered() {
		if err := r.prepare(ctx, r.request); err != nil {
			return fmt.Errorf("giving the guest its project, state volume and secrets: %w", err)
		}
	}
	for _, s := range r.options.Secrets {
		go secret.Keep(ctx, secret.Spec(s), secretSink{r}, r.Log)
	}
	if r.injection == nil {
		return nil
	}
	return r.installTrust(ctx)
}

// KeepProject puts the sandbox's project drive at path, if it was given one.
func (r *Resources) KeepProject(path string) error {
	if r.project == "" || os.Link(r.project, path) == nil {
		return nil
	}
	return sparse.Copy(path, fmt.Sprintf("/proc/self/fd/%d", r.projectFile.Fd())) // the cache may have been deleted
}

// Hold keeps c open until Close.
func (r *Resources) Hold(c io.Closer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.held = append(r.held, c)
}

// Close gives everything back. Call it when the VMM has ended.
func (r *Resources) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.held {
		_ = c.Close() // none of them buffers
	}
}
