package redact

import (
	"bytes"
	"slices"
	"sync"
)

// keptValues is how many of one secret's latest values a History holds.
const keptValues = 256

// History holds the values that a sandbox's secrets have had. It is safe for concurrent use.
type History struct {
	mu     sync.Mutex
	values map[string][][]byte
}

// Add records a secret's new value.
func (h *History) Add(id string, value []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.values == nil {
		h.values = map[string][][]byte{}
	}
	older := slices.DeleteFunc(h.values[id], func(v []byte) bool { return bytes.Equal(v, value) })
	h.values[id] = append(older[max(0, len(older)-keptValues+1):], value)
}

// Set returns the values so far.
func (h *History) Set() *Set {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := &Set{placeholder: "***"}
	for id, values := range h.values {
		for _, value := range values {
			s.add(id, value, 4)
		}
	}
	return s
}
