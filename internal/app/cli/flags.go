package cli

import (
	"time"

	"github.com/spf13/pflag"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Size returns a flag value that stores a size such as 2GiB in *n.
func Size(n *int64) pflag.Value {
	return &parsedFlag[int64]{n, "size", units.ParseSize, units.FormatSize}
}

// Duration returns a flag value that stores a duration such as 90s or 7d in *d.
func Duration(d *time.Duration) pflag.Value {
	return &parsedFlag[time.Duration]{d, "duration", units.ParseDuration, time.Duration.String}
}

type parsedFlag[T ~int64] struct {
	value  *T
	kind   string
	parse  func(string) (T, error)
	format func(T) string
}

func (f *parsedFlag[T]) Type() string { return f.kind }

func (f *parsedFlag[T]) Set(s string) (err error) {
	*f.value, err = f.parse(s)
	return err
}

func (f *parsedFlag[T]) String() string {
	if *f.value == 0 {
		return "0"
	}
	return f.format(*f.value)
}
