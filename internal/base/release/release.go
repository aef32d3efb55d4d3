// Package release compares the version numbers of VMMs and kernels.
package release

import (
	"fmt"
	"slices"
	"strings"
)

// Version is a major, a minor and a patch number.
type Version [3]int

// Parse reads the version that s starts with, as in "v1.16.1-dev" or "7.2".
func Parse(s string) (v Version, ok bool) {
	n, _ := fmt.Sscanf(strings.TrimPrefix(strings.TrimSpace(s), "v"), "%d.%d.%d", &v[0], &v[1], &v[2])
	return v, n >= 2
}

// Compare orders v and w, oldest first.
func (v Version) Compare(w Version) int { return slices.Compare(v[:], w[:]) }

// Before reports whether v is older than the given version.
func (v Version) Before(major, minor, patch int) bool {
	return v.Compare(Version{major, minor, patch}) < 0
}

// Series returns the major and minor numbers, as "7.2".
func (v Version) Series() string { return fmt.Sprintf("%d.%d", v[0], v[1]) }

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }
