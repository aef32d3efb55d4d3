package machine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/vmm"
)

// thawTimeout bounds the wait for the agent of a guest that runs again.
const thawTimeout = time.Minute

// ErrCannotHold means that a guest's agent is too old for its VM to be captured.
var ErrCannotHold = errors.New("this template's agent cannot be paused, forked or snapshotted: build the template again with this release")

// Frozen is a guest that stands still. Either Thaw it or close its Machine.
type Frozen struct {
	machine *Machine
	vm      vmm.Capturer
	release func(next io.ReadWriteCloser)

	mu      sync.Mutex
	thawed  bool
	changes vmm.Changes
}

// Freeze holds the channel, with its streams kept and nothing in flight, and stops
// a restored guest, with its drives' writes in their files. Requests wait until
// Thaw, as does a second Freeze. After an error the guest runs on.
func (m *Machine) Freeze(ctx context.Context) (*Frozen, error) {
	vm, ok := m.vm.(vmm.Capturer)
	switch restore := m.process.Spec.Restore; {
	case !ok || restore == nil:
		return nil, fmt.Errorf("this %s VM cannot be saved while it runs", m.driver.Info().Name)
	case !restore.TrackChanges:
		return nil, ErrCannotHold
	}
	ctx, cancel := m.whileRunning(ctx)
	defer cancel()
	release, err := m.channel.Hold(ctx)
	if err != nil {
		return nil, m.ifEnded(fmt.Errorf("holding the guest's channel: %w", err))
	}
	if err := vm.Freeze(ctx); err != nil {
		release(nil)
		return nil, m.ifEnded(fmt.Errorf("stopping the guest: %w", err))
	}
	return &Frozen{machine: m, vm: vm, release: release}, nil
}

// ifEnded is Explain for errors that a running VM gives too, which must not wait.
func (m *Machine) ifEnded(err error) error {
	if m.Err() == nil {
		return err
	}
	return m.Explain(err)
}

// Save writes the device state, and changed pages at their own offsets in a sparse
// file of the memory's size. Both are new paths on the filesystem of the VM's
// directory, and are not flushed. After an error neither exists.
func (f *Frozen) Save(ctx context.Context, pages, state string) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.thawed {
		return errors.New("the guest is no longer frozen")
	}
	f.changes, err = f.vm.Save(ctx, pages, state)
	return f.machine.ifEnded(err)
}

// Thaw lets the guest and every stream go on, even if ctx has ended. If that
// fails, the channel ends. A second call does nothing.
func (f *Frozen) Thaw(ctx context.Context) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.thawed {
		return nil
	}
	f.thawed = true
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), thawTimeout)
	defer cancel()
	next, err := f.vm.Thaw(ctx)
	if err != nil {
		_ = f.machine.channel.Close()
		return f.machine.Explain(fmt.Errorf("letting the guest run on: %w", err))
	}
	f.release(next)
	return nil
}

// Changed completes the pages file, so that it holds every page that has changed
// since this VM was restored, and returns their ranges, sorted and coalesced.
// Zeros in them are data. Call it after Save, before or after Thaw, and before the
// next Save and the Machine's Close. The file may be renamed, linked or deleted at
// any time, but those ranges must not be written: the next capture may read them.
func (f *Frozen) Changed(ctx context.Context) ([]sparse.Range, error) {
	f.mu.Lock()
	changes := f.changes
	f.mu.Unlock()
	if changes == nil {
		return nil, errors.New("the guest has not been saved")
	}
	return changes(ctx)
}
