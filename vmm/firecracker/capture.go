package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

var _ vmm.Capturer = (*vm)(nil)

// What a capture writes in the working directory. The names of a restore lead
// to the template's files, which Firecracker would write into.
const (
	changedFile  = "changed"
	capturedFile = "captured"
)

func setState(state string) request { return request{http.MethodPatch, "/vm", object{"state": state}} }

func createSnapshot(kind, memory, state string) request {
	return request{http.MethodPut, "/snapshot/create", object{"snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory}}
}

// Freeze needs only a pause: drives are synchronous, and are not served during one.
func (v *vm) Freeze(ctx context.Context) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := errors.Join(launch.CheckCapture(v.spec), CheckSnapshots(vmm.Info{Version: v.version.String()})); err != nil {
		return err
	}
	if err := v.history.probe(v.spec.Dir); err != nil {
		return err
	}
	v.wasReset = false
	return v.api.call(context.WithoutCancel(ctx), setState("Paused"))
}

func (v *vm) Save(ctx context.Context, pages, state string) (vmm.Changes, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := errors.Join(context.Cause(ctx), launch.CheckNew(pages, state)); err != nil {
		return nil, err
	}
	defer os.Remove(filepath.Join(v.dir, changedFile))
	defer os.Remove(filepath.Join(v.dir, capturedFile))
	saved, err := v.create(context.WithoutCancel(ctx))
	if err != nil {
		return nil, fmt.Errorf("saving the guest: %w", err)
	}
	if err = errors.Join(v.collect(changedFile, pages), v.collect(capturedFile, state)); err == nil {
		err = errors.Join(os.Chmod(pages, 0o600), os.Chmod(state, 0o600))
	}
	if err != nil {
		_, _ = os.Remove(pages), os.Remove(state) // either may not have been made
		return nil, err
	}
	return func(ctx context.Context) ([]vmm.Range, error) {
		ranges, err := v.history.complete(ctx, saved, v.spec.Restore.Memory)
		if err != nil {
			return nil, fmt.Errorf("gathering the guest's changed pages: %w", err)
		}
		return ranges, nil
	}, nil
}

// create takes a snapshot, and adds its pages to the history.
func (v *vm) create(ctx context.Context) (*layer, error) {
	kind, full := "Diff", v.history.needsFull()
	if full {
		kind = "Full"
	}
	v.wasReset = true // that comes first, even if it fails
	if err := v.api.call(ctx, createSnapshot(kind, changedFile, capturedFile)); err != nil {
		if !keepsLog(err) {
			v.history.lose()
		}
		return nil, withErrno(err)
	}
	file, err := os.OpenFile(filepath.Join(v.dir, changedFile), os.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		v.history.lose()
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() != v.spec.Memory {
		v.history.lose()
		return nil, errors.Join(errors.New("what Firecracker wrote is not a plain file of the memory's size"), file.Close())
	}
	return v.history.add(&layer{file: file, size: v.spec.Memory, full: full}), nil
}

// keepsLog reports whether a snapshot failed at a step after which Firecracker
// is known to still have its log of written pages.
func keepsLog(err error) bool {
	for _, step := range []string{
		"on the snapshot backing file", "Cannot serialize the microVM state",
		"open on the memory backing file", "set_length on the memory backing file", "Cannot write memory file",
	} {
		if strings.Contains(err.Error(), step) {
			return true
		}
	}
	return false
}

// withErrno lets errors.Is see a full disk in one of Firecracker's messages.
func withErrno(err error) error {
	for _, errno := range []unix.Errno{unix.ENOSPC, unix.EDQUOT} {
		if strings.Contains(strings.ToLower(err.Error()), errno.Error()) {
			return errkind.Mark(err, errno)
		}
	}
	return err
}

func (v *vm) Thaw(ctx context.Context) (io.ReadWriteCloser, error) {
	if err := v.resume(context.WithoutCancel(ctx)); err != nil {
		return nil, err
	}
	return v.Dial(ctx)
}

func (v *vm) resume(ctx context.Context) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	// After a resume, 1.16.1 serves no vsock until the guest has answered a reset,
	// which only a snapshot sends. One to a directory does so, and then fails.
	if !v.wasReset {
		_ = v.api.call(ctx, createSnapshot("Diff", ".", "."))
	}
	return v.api.call(ctx, setState("Resumed"))
}
