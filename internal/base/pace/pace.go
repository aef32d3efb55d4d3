// Package pace waits in ways that a context can end.
package pace

import (
	"context"
	"time"
)

// Sleep returns nil after d, or ctx's cause as soon as that ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return context.Cause(ctx)
}
