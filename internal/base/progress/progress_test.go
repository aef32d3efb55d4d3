package progress

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
)

func TestLogsGetPlainLines(t *testing.T) {
	var log strings.Builder
	now := time.Now()
	b := New(&log, "sending")
	b.now = func() time.Time { return now }
	b.Finish()
	for done := range int64(9) {
		b.Update(done<<20, 8<<20)
		now = now.Add(time.Second)
	}
	b.Finish()
	b.Update(1, 2) // one that fails is not summed up
	b.Finish()
	if want := "sending: 5 MiB of 8 MiB (62%)\nsending: 8 MiB in 9.0s\n"; log.String() != want {
		t.Errorf("got %q, want %q", &log, want)
	}
}

func TestTerminalsGetABar(t *testing.T) {
	t.Setenv("TERM", "xterm")
	screen, terminal, err := pty.Open()
	if err != nil {
		t.Skip(err)
	}
	defer screen.Close()
	if err := pty.Setsize(screen, &pty.Winsize{Rows: 24, Cols: 100}); err != nil {
		t.Fatal(err)
	}
	b := New(terminal, "sending")
	b.Update(1<<20, 2<<20)
	var shown []byte
	for buf := make([]byte, 1024); !strings.Contains(string(shown), "1.0MiB / 2.0MiB"); {
		n, err := screen.Read(buf)
		if shown = append(shown, buf[:n]...); err != nil || len(shown) > 1<<12 {
			t.Fatalf("no bar in %q: %v", shown, err)
		}
	}
	b.Logf("a notice")
	b.Update(2<<20, 2<<20)
	b.Finish()
	terminal.Close()
	rest, _ := io.ReadAll(screen) // a closed terminal ends in EIO
	if !strings.Contains(string(rest), "a notice") || !strings.Contains(string(rest), "sending: 2 MiB in") {
		t.Errorf("the screen ends in %q", rest)
	}
}
