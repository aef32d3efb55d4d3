package redact

import (
	"bytes"
	"io"
	"strings"
	"sync"
)

// Masker passes output on with each secret replaced by asterisks. It is safe
// for concurrent use, but a secret that another stream interrupts is not
// recognized: give each stream its own.
type Masker struct {
	w           io.Writer
	secrets     [][]byte
	placeholder string

	mu      sync.Mutex
	held    []byte // may be the start of a secret
	covered int    // how much of held belongs to a secret already masked
}

// Mask returns a Masker that writes to w. Close it when the stream ends.
func (s *Set) Mask(w io.Writer) *Masker {
	if s == nil {
		return &Masker{w: w}
	}
	return &Masker{w: w, secrets: s.masked, placeholder: s.placeholder}
}

// MaskString returns text with its secrets masked.
func (s *Set) MaskString(text string) string {
	var out strings.Builder
	_ = s.Mask(&out).pass([]byte(text), true) // a Builder cannot fail
	return out.String()
}

// Write holds back only an end of p that could be the start of a secret.
func (m *Masker) Write(p []byte) (int, error) {
	if err := m.pass(p, false); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Close writes what was held back. It leaves the underlying writer open.
func (m *Masker) Close() error { return m.pass(nil, true) }

func (m *Masker) pass(p []byte, final bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	data := append(m.held, p...)
	out := make([]byte, 0, len(data))
	i := 0
	for ; i < len(data); i++ {
		length, undecided := m.match(data[i:])
		if undecided && !final {
			break
		}
		if length > 0 && m.covered == 0 {
			out = append(out, m.placeholder...)
		}
		// Secrets may overlap, so every position is tried, masked or not.
		if m.covered = max(m.covered, length); m.covered > 0 {
			m.covered--
		} else {
			out = append(out, data[i])
		}
	}
	m.held = append(data[:0], data[i:]...)
	if len(out) == 0 {
		return nil
	}
	_, err := m.w.Write(out)
	return err
}

// match returns the length of the longest secret that data starts with, and
// whether more data could complete another.
func (m *Masker) match(data []byte) (length int, undecided bool) {
	for _, secret := range m.secrets {
		if bytes.HasPrefix(data, secret) {
			length = max(length, len(secret))
		} else if bytes.HasPrefix(secret, data) {
			undecided = true
		}
	}
	return length, undecided
}
