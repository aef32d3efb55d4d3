// Package printable makes text from guests and stores safe to show.
package printable

import (
	"strings"
	"unicode"
)

// Text makes s safe to put in a message: it is cut to 8 KiB,
// and control characters, which could drive a terminal, are replaced.
func Text(s string) string {
	const limit = 8 << 10
	if len(s) > limit {
		s = s[:limit] + "..."
	}
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\r':
			return -1
		case r == '\n' || r == '\t' || !unicode.IsControl(r):
			return r
		}
		return unicode.ReplacementChar
	}, s)
}
