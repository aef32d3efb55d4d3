// Package redact keeps secrets out of what builds and sandboxes leave behind: it
// finds them in streams of data, and masks them in output.
package redact

import (
	"bytes"
	"maps"
	"slices"
)

// MinLength is the shortest secret that is searched for. Shorter ones occur in
// any image by chance, so they are only masked.
const MinLength = 6

// Set is a build's secrets. A nil *Set holds none.
type Set struct {
	searched    []secret
	masked      [][]byte
	short       []string
	placeholder string
}

type secret struct {
	id    string
	value []byte
}

// New returns the set of values, by id. White space around a value is not part
// of it, since programs drop the newline that ends a secret's file.
func New(values map[string][]byte) *Set {
	s := &Set{placeholder: "****"}
	for _, id := range slices.Sorted(maps.Keys(values)) {
		s.add(id, values[id], MinLength)
	}
	return s
}

func (s *Set) add(id string, value []byte, shortestLine int) {
	switch value = bytes.TrimSpace(value); {
	case len(value) == 0:
		return
	case len(value) < MinLength:
		s.short = append(s.short, id)
	default:
		s.searched = append(s.searched, secret{id, value})
	}
	s.masked = append(s.masked, value)
	// Programs print a key file line by line, each behind a prefix. Lines are
	// not searched for: every PEM file has the same first one.
	for line := range bytes.Lines(value) {
		if line = bytes.TrimSpace(line); len(line) >= shortestLine && len(line) < len(value) {
			s.masked = append(s.masked, line)
		}
	}
}

// TooShort returns the ids of the secrets that are not searched for.
func (s *Set) TooShort() []string {
	if s == nil {
		return nil
	}
	return s.short
}
