package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/sbxkit/sbxkit/vmm"
	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

var _ vmm.Capturer = (*vm)(nil)

// Freeze needs only stop, which also waits for the drives' requests.
func (v *vm) Freeze(ctx context.Context) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := launch.CheckCapture(v.spec); err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	if err := v.monitor.run(ctx, nil, command{Execute: "stop"}); err != nil {
		return errors.Join(err, v.monitor.run(ctx, nil, command{Execute: "cont"}))
	}
	return nil
}

func (v *vm) Thaw(ctx context.Context) (io.ReadWriteCloser, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return nil, v.monitor.run(context.WithoutCancel(ctx), nil, command{Execute: "cont"})
}

// Save does without a migration, which would write all of a privately mapped
// memory. Private pages stay so, and each Save therefore holds all the changes.
func (v *vm) Save(ctx context.Context, pages, state string) (_ vmm.Changes, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := errors.Join(context.Cause(ctx), launch.CheckNew(pages, state)); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_, _ = os.Remove(pages), os.Remove(state) // either may not have been made
		}
	}()
	if err := v.saveDevices(context.WithoutCancel(ctx), state); err != nil {
		return nil, fmt.Errorf("saving the guest's device state: %w", err)
	}
	ranges, err := v.savePages(ctx, pages)
	if err != nil {
		return nil, fmt.Errorf("saving the guest's changed pages: %w", err)
	}
	return func(context.Context) ([]vmm.Range, error) { return slices.Clone(ranges), nil }, nil
}
