// Package tail keeps the end of a guest's output, for error messages.
package tail

import (
	"strings"
	"sync"

	"github.com/sbxkit/sbxkit/internal/printable"
)

const limit = 64 << 10

// Buffer holds the last 64 KiB written to it. It is safe for concurrent use.
type Buffer struct {
	mu   sync.Mutex
	data []byte
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data = append(b.data, p[max(0, len(p)-limit):]...)
	if len(b.data) > 2*limit {
		b.data = append(b.data[:0], b.data[len(b.data)-limit:]...)
	}
	return len(p), nil
}

// String returns all that is held, as it was written.
func (b *Buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return string(b.data[max(0, len(b.data)-limit):])
}

// Lines returns the last n lines, safe to print.
func (b *Buffer) Lines(n int) string {
	text := strings.TrimRight(b.String(), "\r\n")
	lines := strings.Split(text[max(0, len(text)-4096):], "\n")
	return printable.Text(strings.Join(lines[max(0, len(lines)-n):], "\n"))
}

// Quote returns the last lines, indented under a heading, to end a message
// with. With no output it returns "".
func (b *Buffer) Quote(heading string) string {
	lines := b.Lines(20)
	if lines == "" {
		return ""
	}
	return "\n" + heading + ":\n    " + strings.ReplaceAll(lines, "\n", "\n    ")
}
