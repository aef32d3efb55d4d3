package builder

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

func TestAwaitIdle(t *testing.T) {
	errGone := errors.New("the guest stopped")
	for name, c := range map[string]struct {
		cpus  int
		limit time.Duration
		busy  []time.Duration // in each second, after which the guest stops
		idle  bool
		err   error
	}{
		"idle at once":              {cpus: 1, busy: []time.Duration{0}, idle: true},
		"idle after some work":      {cpus: 2, limit: time.Hour, busy: []time.Duration{2 * time.Second, time.Second, 50 * time.Millisecond}, idle: true},
		"one thread of many spins":  {cpus: 32, busy: []time.Duration{time.Second}},
		"the guest stops meanwhile": {cpus: 1, limit: time.Hour, busy: []time.Duration{time.Second}, err: errGone},
	} {
		t.Run(name, func(t *testing.T) {
			total, left := wire.Usage{CPUs: c.cpus}, append([]time.Duration{0}, c.busy...)
			usage := func(context.Context) (wire.Usage, error) {
				if len(left) == 0 {
					return wire.Usage{}, errGone
				}
				total.CPUBusy += left[0]
				total.CPUIdle += time.Duration(c.cpus)*time.Second - left[0]
				left = left[1:]
				return total, nil
			}
			if idle, err := awaitIdle(t.Context(), usage, 0, c.limit); idle != c.idle || !errors.Is(err, c.err) || len(left) > 0 {
				t.Errorf("got %v and %v, with %d seconds left", idle, err, len(left))
			}
		})
	}
}
