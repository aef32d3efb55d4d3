package buildlog

import (
	"bytes"
	"io"
	"regexp"
	"strings"
	"sync"

	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/redact"
)

const (
	tailLines  = 20
	maxLineLen = 4096
)

// colours matches the escape sequences that programs use for colour and progress.
var colours = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]`) })

// Output is what one command in a guest prints. Every line gets a prefix and
// loses its control characters, so it can drive neither a terminal nor a CI runner.
type Output struct {
	log      *Log
	label    string
	onScreen bool

	mu      sync.Mutex
	streams []*stream
	tail    []string
}

// Live returns an Output that is shown as it comes.
func (l *Log) Live(label string) *Output { return &Output{log: l, label: label, onScreen: true} }

// Quiet returns an Output that goes to the log file alone.
func (l *Log) Quiet(label string) *Output { return &Output{log: l, label: label} }

// Stream returns a writer for one of the command's streams.
func (o *Output) Stream() io.Writer {
	s := &stream{output: o}
	s.masker = o.log.secrets.Mask(s)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.streams = append(o.streams, s)
	return s.masker
}

// Finish writes out unfinished lines, and returns the last lines of all streams.
func (o *Output) Finish() string {
	o.mu.Lock()
	streams := o.streams
	o.mu.Unlock()
	for _, s := range streams {
		s.masker.Close()
		s.mu.Lock()
		s.endLine()
		s.mu.Unlock()
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return strings.Join(o.tail, "\n")
}

func (o *Output) add(raw []byte) {
	// Masked again, since a colour code may have split a secret.
	line := printable.Text(o.log.secrets.MaskString(string(colours().ReplaceAll(raw, nil))))
	o.mu.Lock()
	o.tail = append(o.tail[max(0, len(o.tail)-tailLines+1):], line)
	o.mu.Unlock()
	o.log.line("  "+o.label+" | "+line, o.onScreen)
}

// stream cuts masked bytes into lines. A carriage return ends one too.
type stream struct {
	output *Output
	masker *redact.Masker

	mu   sync.Mutex
	line []byte
}

func (s *stream) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range p {
		if c == '\n' || c == '\r' {
			s.endLine()
		} else if s.line = append(s.line, c); len(s.line) == maxLineLen {
			s.endLine()
		}
	}
	return len(p), nil
}

func (s *stream) endLine() {
	if len(bytes.TrimSpace(s.line)) > 0 {
		s.output.add(s.line)
	}
	s.line = s.line[:0]
}
