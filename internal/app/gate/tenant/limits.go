package tenant

import (
	"errors"
	"fmt"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Limits are the most that a tenant may have at one time. Zero allows none.
type Limits struct {
	// Sandboxes and Memory count those that run. Memory is what their guests see.
	Sandboxes int   `json:"sandboxes"`
	Memory    int64 `json:"memory"`
	Builds    int   `json:"builds"`
	// Stored is the bytes of snapshots, builds, uploads and paused sandboxes.
	Stored int64 `json:"stored"`
	// Rate is in requests a second. Twice as many may come at once.
	Rate int `json:"rate"`
}

// DefaultLimits are a new key's.
var DefaultLimits = Limits{Sandboxes: 100, Memory: 64 * units.GiB, Builds: 2, Stored: 100 * units.GiB, Rate: 500}

// ErrLimit means that a request would take a tenant past a limit.
var ErrLimit = errors.New("over a limit")

// OverLimit returns an ErrLimit that says which.
func OverLimit(format string, args ...any) error {
	return errkind.Mark(fmt.Errorf(format, args...), ErrLimit)
}

func (l Limits) check() error {
	if min(l.Sandboxes, l.Builds, l.Rate) < 0 || min(l.Memory, l.Stored) < 0 {
		return errors.New("a limit cannot be negative")
	}
	return nil
}
