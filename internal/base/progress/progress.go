// Package progress shows how far a transfer has come: a bar on a terminal, and
// a plain line now and then in a log.
package progress

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

const lineInterval = 5 * time.Second

// Bar shows one transfer. It draws nothing until it has something to show, and
// is safe for concurrent use.
type Bar struct {
	out   io.Writer
	label string
	now   func() time.Time

	mu          sync.Mutex
	done, total int64
	began, said time.Time
	screen      *mpb.Progress // on a terminal
	bar         *mpb.Bar
}

// New returns a bar that writes to out. Call Finish when the transfer ends.
func New(out io.Writer, label string) *Bar { return &Bar{out: out, label: label, now: time.Now} }

// Update says that done bytes of total have moved.
func (b *Bar) Update(done, total int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if total <= 0 {
		return
	}
	if b.began.IsZero() {
		b.start()
	}
	b.done, b.total = done, total
	switch {
	case b.bar != nil:
		b.bar.SetTotal(total, false)
		b.bar.SetCurrent(done)
	case b.now().Sub(b.said) >= lineInterval:
		b.said = b.now()
		fmt.Fprintf(b.out, "%s: %s of %s (%d%%)\n", b.label, units.FormatSize(done), units.FormatSize(total), 100*done/total)
	}
}

func (b *Bar) start() {
	b.began, b.said = b.now(), b.now()
	if f, ok := b.out.(*os.File); !ok || !term.IsTerminal(int(f.Fd())) || os.Getenv("TERM") == "dumb" {
		return
	}
	b.screen = mpb.New(mpb.WithOutput(b.out), mpb.WithWidth(40))
	b.bar = b.screen.AddBar(0,
		mpb.PrependDecorators(decor.Name(b.label)),
		mpb.AppendDecorators(decor.CountersKibiByte("%.1f / %.1f  "), decor.AverageSpeed(decor.SizeB1024(0), "%.1f")))
}

// Write writes whole lines without breaking the bar.
func (b *Bar) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.screen != nil {
		return b.screen.Write(p)
	}
	return b.out.Write(p)
}

// Logf writes one line.
func (b *Bar) Logf(format string, args ...any) { fmt.Fprintf(b, format+"\n", args...) }

// Finish takes the bar away and, if the transfer was completed, sums it up. A
// later Update starts a new one.
func (b *Bar) Finish() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.screen != nil {
		b.bar.Abort(true)
		b.screen.Wait()
	}
	if b.total > 0 && b.done >= b.total {
		fmt.Fprintf(b.out, "%s: %s in %.1fs\n", b.label, units.FormatSize(b.total), b.now().Sub(b.began).Seconds())
	}
	b.screen, b.bar, b.done, b.total, b.began = nil, nil, 0, 0, time.Time{}
}
