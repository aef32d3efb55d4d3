// Package units reads and prints sizes and durations as people write them.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Binary size units.
const (
	KiB int64 = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

var sizeUnits = map[string]int64{
	"b": 1, "k": KiB, "kb": KiB, "ki": KiB, "kib": KiB, "m": MiB, "mb": MiB, "mi": MiB, "mib": MiB,
	"g": GiB, "gb": GiB, "gi": GiB, "gib": GiB, "t": TiB, "tb": TiB, "ti": TiB, "tib": TiB,
}

// ParseSize reads a size such as 1G, 1GB, 1gib or "1024 MiB". Every unit is
// binary, as in Docker and Firecracker: nobody means 953.67 MiB by "1GB" of RAM.
func ParseSize(s string) (int64, error) {
	number, unit := split(s)
	n, err := strconv.ParseFloat(number, 64)
	if err != nil {
		return 0, fmt.Errorf("%q is not a size: write it like 512MiB or 1.5GiB", s)
	}
	scale, known := sizeUnits[unit]
	switch {
	case unit == "" && n >= 64:
		return 0, fmt.Errorf("%q has no unit: write %sMiB", s, number)
	case unit == "" && n != 0:
		return 0, fmt.Errorf("%q has no unit: write %sGiB", s, number)
	case unit != "" && !known:
		return 0, fmt.Errorf("%q is not a size: write a number and B, KiB, MiB, GiB or TiB, like 1.5GiB", s)
	}
	if n*float64(scale) >= math.MaxInt64 {
		return 0, fmt.Errorf("%q is too large a size", s)
	}
	return int64(n * float64(scale)), nil
}

// FormatSize prints n bytes with a binary unit.
func FormatSize(n int64) string {
	for _, u := range []struct {
		size int64
		name string
	}{{TiB, "TiB"}, {GiB, "GiB"}, {MiB, "MiB"}, {KiB, "KiB"}} {
		if n >= u.size || -n >= u.size {
			return strings.TrimSuffix(strconv.FormatFloat(float64(n)/float64(u.size), 'f', 1, 64), ".0") + " " + u.name
		}
	}
	return strconv.FormatInt(n, 10) + " B"
}

// ParseDuration reads Go's durations (90s, 1h30m) in any letter case and with
// spaces, and also whole words and days: "3 min", 7d, 2w.
func ParseDuration(s string) (time.Duration, error) {
	number, unit := split(s)
	if n, err := strconv.ParseFloat(number, 64); err == nil {
		if unit == "" && n != 0 {
			return 0, fmt.Errorf("%q has no unit: write %ss or %sm", s, number, number)
		}
		if scale := durationWord(unit); scale != 0 && n*float64(scale) < math.MaxInt64 {
			return time.Duration(n * float64(scale)), nil
		}
	}
	d, err := time.ParseDuration(strings.ToLower(strings.Join(strings.Fields(s), "")))
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%q is not a duration: write it like 150ms, 30s, 5m, 2h or 7d", s)
	}
	return d, nil
}

func durationWord(unit string) time.Duration {
	switch strings.TrimSuffix(unit, "s") {
	case "sec", "second":
		return time.Second
	case "min", "minute":
		return time.Minute
	case "hr", "hour":
		return time.Hour
	case "d", "day":
		return 24 * time.Hour
	case "w", "week":
		return 7 * 24 * time.Hour
	}
	return 0
}

// split separates the leading number from its lower-cased unit.
func split(s string) (number, unit string) {
	s = strings.TrimSpace(s)
	end := strings.IndexFunc(s, func(r rune) bool { return r != '.' && !unicode.IsDigit(r) })
	if end < 0 {
		return s, ""
	}
	return s[:end], strings.ToLower(strings.TrimSpace(s[end:]))
}
