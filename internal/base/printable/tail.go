package printable

import (
	"strings"
	"sync"
)

const tailLimit = 64 << 10

// Tail holds the last 64 KiB written to it. It is safe for concurrent use.
type Tail struct {
	mu   sync.Mutex
	data []byte
}

func (b *Tail) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data = append(b.data, p[max(0, len(p)-tailLimit):]...)
	if len(b.data) > 2*tailLimit {
		b.data = append(b.data[:0], b.data[len(b.data)-tailLimit:]...)
	}
	return len(p), nil
}

// String returns all that is held, as it was written.
func (b *Tail) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return string(b.data[max(0, len(b.data)-tailLimit):])
}

// Lines returns the last n lines, safe to print.
func (b *Tail) Lines(n int) string {
	text := strings.TrimRight(b.String(), "\r\n")
	lines := strings.Split(text[max(0, len(text)-4096):], "\n")
	return Text(strings.Join(lines[max(0, len(lines)-n):], "\n"))
}

// Quote returns the last lines, indented under a heading, to end a message
// with. With no output it returns "".
func (b *Tail) Quote(heading string) string {
	lines := b.Lines(20)
	if lines == "" {
		return ""
	}
	return "\n" + heading + ":\n    " + strings.ReplaceAll(lines, "\n", "\n    ")
}
