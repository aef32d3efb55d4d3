package units_test

import (
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

func TestParseSize(t *testing.T) {
	for _, s := range []string{"1G", "1GB", "1gib", "1Gi", "1024 MiB", " 1.0 gb ", "1073741824B"} {
		if got, err := units.ParseSize(s); got != 1<<30 || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v", s, got, err)
		}
	}
	for s, want := range map[string]string{
		"2": "write 2GiB", "512": "write 512MiB", "-1G": "not a size", "1,5G": "not a size",
		"": "not a size", "9999999999T": "too large",
	} {
		if _, err := units.ParseSize(s); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("ParseSize(%q): %v, want %q", s, err, want)
		}
	}
}

func TestFormatSize(t *testing.T) {
	for n, want := range map[int64]string{0: "0 B", 1536: "1.5 KiB", 1 << 30: "1 GiB", -3 << 20: "-3 MiB"} {
		if got := units.FormatSize(n); got != want {
			t.Errorf("FormatSize(%d) = %q, want %q", n, got, want)
		}
	}
}

func TestParseDuration(t *testing.T) {
	for s, want := range map[string]time.Duration{
		"0": 0, "150ms": 150 * time.Millisecond, "3 Min": 3 * time.Minute, "1H 30m": 90 * time.Minute,
		"7d": 168 * time.Hour, "2 weeks": 336 * time.Hour, "30 s": 30 * time.Second,
	} {
		if got, err := units.ParseDuration(s); got != want || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v", s, got, err)
		}
	}
	for _, s := range []string{"30", "-5s", "soon", ""} {
		if _, err := units.ParseDuration(s); err == nil {
			t.Errorf("ParseDuration(%q) passed", s)
		}
	}
}
