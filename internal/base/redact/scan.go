package redact

import (
	"bytes"
	"fmt"
	"io"
)

// LeakError says that a secret's bytes were found.
type LeakError struct{ ID string }

func (e *LeakError) Error() string { return fmt.Sprintf("found the bytes of secret %q", e.ID) }

// Scanner returns a writer that discards its input, and fails with a
// *LeakError once that holds a secret, also one split across writes.
func (s *Set) Scanner() io.Writer {
	if s == nil || len(s.searched) == 0 {
		return io.Discard
	}
	sc := &scanner{secrets: s.searched}
	for _, secret := range s.searched {
		sc.overlap = max(sc.overlap, len(secret.value)-1)
	}
	return sc
}

// Scan returns a *LeakError if r holds a secret. With no secret to search for,
// it reads nothing.
func (s *Set) Scan(r io.Reader) error {
	if s == nil || len(s.searched) == 0 {
		return nil
	}
	_, err := io.Copy(s.Scanner(), r)
	return err
}

type scanner struct {
	secrets []secret
	overlap int
	tail    []byte // the last overlap bytes written
}

func (s *scanner) Write(p []byte) (int, error) {
	seam := append(s.tail, p[:min(len(p), s.overlap)]...)
	for _, secret := range s.secrets {
		if bytes.Contains(seam, secret.value) || bytes.Contains(p, secret.value) {
			return 0, &LeakError{secret.id}
		}
	}
	last := seam
	if len(p) > s.overlap {
		last = p
	}
	s.tail = append(seam[:0], last[max(0, len(last)-s.overlap):]...)
	return len(p), nil
}
