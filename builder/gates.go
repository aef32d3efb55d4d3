package builder

import (
	"fmt"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Limits are gates on a template. Zero means no limit.
type Limits struct {
	// MaxSize bounds the stored bytes, inherited ones included.
	MaxSize int64
	// MaxRestore bounds the median time from launching the VMM to ready.
	MaxRestore time.Duration
}

// gate records a condition, in place of any earlier look at it, and returns an
// error that wraps ErrGate unless it was met.
func (j *job) gate(name string, passed bool, format string, args ...any) error {
	detail := fmt.Sprintf(format, args...)
	others := slices.DeleteFunc(j.result.Gates, func(g Gate) bool { return g.Name == name })
	j.result.Gates = append(others, Gate{Name: name, Passed: passed, Detail: j.secrets.MaskString(detail)})
	if passed {
		return nil
	}
	return mark(fmt.Errorf("%s: %s", name, detail), ErrGate)
}

func (j *job) gateSize(limit int64) error {
	if limit == 0 {
		return nil
	}
	size := j.result.Size.Total
	return j.gate("max-size", size <= limit, "the template has %s, and the limit is %s", units.FormatSize(size), units.FormatSize(limit))
}

func (j *job) gateRestore(limit time.Duration) error {
	if limit == 0 {
		return nil
	}
	median := j.result.RestoreTime()
	return j.gate("max-restore", median <= limit, "the median restore took %s, and the limit is %s", median.Round(100*time.Microsecond), limit)
}
