// Package overlay makes one memory file of a template's and the pages that a
// sandbox changed, for any number of VMMs to restore from and share.
package overlay

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Spec describes a memory file. Once Open has returned, Base and Pages may be
// unlinked, but not written to, and Keep may be closed.
type Spec struct {
	// Dir is the view's own directory, which Open makes if it is missing. It goes
	// with the view's last user.
	Dir string
	// Base is the template's memory, which may be a lazy template's.
	Base string
	// Pages holds the Changed ranges, which are ascending, at their own offsets.
	Pages   string
	Changed []sparse.Range
	// Keep stay open for as long as Base is read: the template's Hold and Watch.
	// If a Watch among them fails, so does the view. Nil ones are passed over.
	Keep []*os.File
	// HotFile, if set, is the template's. What a restore touches is read ahead, so
	// do not use prefetch.Hot on the view, which would read far more.
	HotFile string
}

// View is a handle on the memory file. Close it once its VMM has opened Path.
type View struct {
	Path string
	// Watch is nil unless the file is served. It keeps the server running while
	// any copy of it is open, and yields a reason, or EOF, when serving has
	// failed, so each sandbox needs its own.
	Watch *os.File

	dir  string
	hold *os.File // dir, with a shared lock
}

// Open makes the memory file by a reflink, else with a FUSE server, else by a
// sparse copy.
func Open(ctx context.Context, spec Spec) (*View, error) {
	return open(ctx, spec, lazyfs.Available)
}

func open(ctx context.Context, spec Spec, canServe func() error) (*View, error) {
	v := &View{dir: spec.Dir}
	for v.hold == nil {
		err := os.MkdirAll(spec.Dir, 0o700)
		if err == nil {
			if v.hold, err = flock.Open(spec.Dir, flock.Shared); errors.Is(err, os.ErrNotExist) {
				continue // a sweep came between
			}
		}
		if err != nil {
			return nil, err
		}
	}
	if err := v.make(ctx, &spec, canServe); err != nil {
		v.Close()
		return nil, fmt.Errorf("laying the changed pages over %s: %w", spec.Base, err)
	}
	return v, nil
}

func (v *View) make(ctx context.Context, spec *Spec, canServe func() error) error {
	pages, err := os.Open(spec.Pages)
	if err != nil {
		return err
	}
	defer pages.Close()
	for _, path := range []string{spec.Base, spec.Pages} {
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		if err := sparse.CheckRanges(spec.Changed, info.Size()); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	v.Path = filepath.Join(v.dir, snapshotfmt.FileMemory)
	if sparse.Clone(v.Path, spec.Base) != nil {
		if err = canServe(); err == nil {
			err = v.serve(ctx, spec, pages)
		}
		if !errors.Is(err, lazyfs.ErrUnavailable) {
			return err
		}
		return Flatten(ctx, v.Path, spec.Base, spec.Pages, spec.Changed)
	}
	return patch(ctx, v.Path, pages, spec.Changed)
}

// Flatten writes the memory as a plain file, which it leaves incomplete if it fails.
func Flatten(ctx context.Context, path, base, pages string, changed []sparse.Range) error {
	top, err := os.Open(pages)
	if err != nil {
		return err
	}
	defer top.Close()
	if err := sparse.Copy(path, base); err != nil {
		return err
	}
	return patch(ctx, path, top, changed)
}

// patch writes through the page cache, where the VMMs will look.
func patch(ctx context.Context, path string, pages *os.File, changed []sparse.Range) error {
	out, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	// A jailed VMM reads it as another user. The directory keeps everyone else out.
	err = out.Chmod(0o644)
	buf := make([]byte, 1<<20)
	for i := 0; i < len(changed) && err == nil; i++ {
		r := changed[i]
		if err = context.Cause(ctx); err == nil {
			_, err = io.CopyBuffer(io.NewOffsetWriter(out, r.Offset), io.NewSectionReader(pages, r.Offset, r.Length), buf)
		}
	}
	return errors.Join(err, out.Close())
}

// Share returns another handle on the same file, with a Watch of its own.
func (v *View) Share(ctx context.Context) (*View, error) {
	shared := &View{Path: v.Path, dir: v.dir}
	var err error
	if shared.hold, err = flock.Open(v.dir, flock.Shared); err != nil {
		return nil, fmt.Errorf("sharing %s: %w", v.Path, err)
	}
	if v.Watch != nil {
		if shared.Watch, err = place(v.dir).Join(ctx); err != nil {
			shared.Close()
			return nil, fmt.Errorf("sharing %s: %w", v.Path, err)
		}
	}
	return shared, nil
}

// Close closes this process's handle. VMMs that have the file open are not
// disturbed, so long as their copies of Watch are.
func (v *View) Close() error {
	v.hold.Close()
	if v.Watch != nil {
		v.Watch.Close()
	}
	return Clear(v.dir)
}

// Clear unmounts and removes a view's directory, unless a handle or a server
// still has it. It is for a sweep after a kill.
func Clear(dir string) error {
	held, err := flock.Open(dir, flock.TryExclusive)
	if errors.Is(err, flock.ErrHeld) || errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer held.Close()
	if err := lazyfs.Unmount(place(dir).Mount); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}

// Sweep clears each directory in parent, which holds nothing but views.
func Sweep(parent string) error {
	dirs, err := os.ReadDir(parent)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	for _, dir := range dirs {
		err = errors.Join(err, Clear(filepath.Join(parent, dir.Name())))
	}
	return err
}
