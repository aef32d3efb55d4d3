// Package buildlog carries a build's progress and its guests' output to the
// screen and to a log file, as plain lines with no secret in them.
package buildlog

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/redact"
)

const (
	keptLogs    = 50
	maxFileSize = 32 << 20
)

// Log is safe for concurrent use. A log that cannot be written fails no build.
type Log struct {
	screen  io.Writer
	secrets *redact.Set
	begun   time.Time

	mu   sync.Mutex
	file *os.File
	size int
}

// New returns a Log that writes to screen alone. Both arguments may be nil.
func New(screen io.Writer, secrets *redact.Set) *Log {
	if screen == nil {
		screen = io.Discard
	}
	return &Log{screen: screen, secrets: secrets, begun: time.Now()}
}

// CreateFile starts the log file of the named template in dir, and removes the oldest ones.
func (l *Log) CreateFile(dir, name string) (path string, err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	entries, _ := os.ReadDir(dir)
	entries = slices.DeleteFunc(entries, func(e os.DirEntry) bool {
		ours, _ := filepath.Match("build-*.log", e.Name())
		return !ours
	})
	for _, old := range entries[:max(0, len(entries)-keptLogs+1)] {
		os.Remove(filepath.Join(dir, old.Name()))
	}
	file, err := os.CreateTemp(dir, "build-"+l.begun.UTC().Format("20060102T150405")+"-"+name+"-*.log")
	if err != nil {
		return "", err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.file = file
	return file.Name(), nil
}

// Close closes the log file.
func (l *Log) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.file != nil {
		l.file.Close()
		l.file = nil
	}
}

// Printf writes one line of progress, even if a file's name in it has several.
func (l *Log) Printf(format string, args ...any) {
	text := printable.Text(l.secrets.MaskString(fmt.Sprintf(format, args...)))
	l.line(strings.ReplaceAll(strings.TrimRight(text, "\n"), "\n", `\n`), true)
}

// Record writes one line to the log file alone.
func (l *Log) Record(format string, args ...any) {
	l.line(l.secrets.MaskString(fmt.Sprintf(format, args...)), false)
}

func (l *Log) line(text string, onScreen bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if onScreen {
		fmt.Fprintln(l.screen, text)
	}
	if l.file == nil || l.size > maxFileSize {
		return
	}
	n, _ := fmt.Fprintf(l.file, "%8.3f %s\n", time.Since(l.begun).Seconds(), text)
	if l.size += n; l.size > maxFileSize {
		fmt.Fprintf(l.file, "the log ends here, at its limit of %d MiB\n", maxFileSize>>20)
	}
}
