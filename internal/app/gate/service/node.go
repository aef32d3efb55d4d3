package service

import (
	"context"
	"io"
	"io/fs"
	"net"

	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Node is where sandboxes run. It knows nothing of tenants or of E2B, and no
// reference or id that it is given comes from a caller.
type Node interface {
	// Describe returns a template's config, which the caller does not change.
	Describe(ctx context.Context, ref string) (*snapshotfmt.Config, error)
	Start(ctx context.Context, ref string, opts sandbox.StartOptions) (Guest, error)
	// Find returns a sandbox whose Info is as of now, or sandbox.ErrNoSandbox.
	Find(ctx context.Context, id string) (Guest, error)
	List(ctx context.Context) ([]sandbox.Info, error)
	Fork(ctx context.Context, id string, opts []sandbox.StartOptions) ([]Guest, error)
	Resume(ctx context.Context, id string, opts sandbox.StartOptions) (Guest, error)
	// Reboot gives a paused sandbox the memory of a fresh boot on its disk.
	Reboot(ctx context.Context, id string) error
	// PausedSize is the bytes that a paused sandbox adds to its template.
	PausedSize(ctx context.Context, id string) int64
	// RemoveTemplate deletes a template from its store.
	RemoveTemplate(ctx context.Context, ref string) error
}

// Guest reaches one sandbox. Its methods are described at host.Sandbox.
type Guest interface {
	Info() sandbox.Info
	Update(ctx context.Context, u sandbox.Update) error
	Snapshot(ctx context.Context, opts sandbox.SnapshotOptions) (sandbox.Snapshot, error)
	Pause(ctx context.Context, opts sandbox.SnapshotOptions) (sandbox.Snapshot, error)
	Wait(ctx context.Context) error
	Stop(ctx context.Context) error
	Usage(ctx context.Context) (sandbox.Usage, error)
	Dial(ctx context.Context, port int) (net.Conn, error)

	Exec(ctx context.Context, cmd sandbox.Command) (sandbox.Exit, error)
	Attach(ctx context.Context, pid int, a sandbox.Attachment) (sandbox.Exit, error)
	Control(ctx context.Context, pid int, c sandbox.Control) error
	Processes(ctx context.Context) ([]sandbox.Process, error)

	Stat(ctx context.Context, path string, as sandbox.Access) (sandbox.FileInfo, error)
	List(ctx context.Context, path string, depth int, as sandbox.Access) ([]sandbox.FileInfo, error)
	Mkdir(ctx context.Context, path string, perm fs.FileMode, as sandbox.Access) (sandbox.FileInfo, error)
	Move(ctx context.Context, from, to string, as sandbox.Access) (sandbox.FileInfo, error)
	Remove(ctx context.Context, path string, recursive bool, as sandbox.Access) error
	ReadTo(ctx context.Context, path string, w io.Writer, opts sandbox.ReadOptions) error
	WriteFrom(ctx context.Context, path string, content io.Reader, opts sandbox.WriteOptions) (sandbox.FileInfo, error)
	Watch(ctx context.Context, path string, opts sandbox.WatchOptions) (sandbox.Watcher, error)
}
