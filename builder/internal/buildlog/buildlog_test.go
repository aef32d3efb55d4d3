package buildlog_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/internal/base/redact"
)

func TestGuestOutputIsPlainAndMasked(t *testing.T) {
	var screen strings.Builder
	log := buildlog.New(&screen, redact.New(map[string][]byte{"token": []byte("made-up-secret")}))
	path, err := log.CreateFile(t.TempDir(), "demo")
	if err != nil {
		t.Fatal(err)
	}
	output := log.Live("warmup")
	stdout, stderr := output.Stream(), output.Stream()
	_, _ = io.WriteString(stdout, "key made-up")
	_, _ = io.WriteString(stderr, "10%\r::error::\x1b[31mred\x1b[0m\x1b]0;title\a\r\n")
	_, _ = io.WriteString(stdout, "-secret\nmade-\x1b[1mup-secret\nno newline")
	_, _ = io.WriteString(log.Quiet("console").Stream(), "kernel line\n")
	tail := output.Finish()
	log.Close()

	want := "10%\n::error::red\ufffd]0;title\ufffd\nkey ****\n****\nno newline"
	if tail != want {
		t.Errorf("tail:\n%q\nwant:\n%q", tail, want)
	}
	if want := "  warmup | " + strings.ReplaceAll(want, "\n", "\n  warmup | ") + "\n"; screen.String() != want {
		t.Errorf("screen:\n%q\nwant:\n%q", screen.String(), want)
	}
	file, _ := os.ReadFile(path)
	if text := string(file); !strings.Contains(text, "console | kernel line") || !strings.Contains(text, "warmup | key ****") {
		t.Errorf("log file:\n%s", text)
	}
}

func TestProgressIsOneLine(t *testing.T) {
	var screen strings.Builder
	buildlog.New(&screen, nil).Printf("file %s changed", "a\n::error::\x1b[2J")
	if want := "file a\\n::error::\ufffd[2J changed\n"; screen.String() != want {
		t.Errorf("got %q, want %q", screen.String(), want)
	}
}

func TestTailIsBounded(t *testing.T) {
	output := buildlog.New(nil, nil).Live("start")
	stream := output.Stream()
	_, _ = io.WriteString(stream, strings.Repeat("x", 1<<20))
	if n := len(output.Finish()); n == 0 || n > 100<<10 {
		t.Errorf("one long line left a tail of %d bytes", n)
	}
	for i := range 1000 {
		fmt.Fprintln(stream, i)
	}
	if tail := output.Finish(); !strings.HasPrefix(tail, "980\n") || !strings.HasSuffix(tail, "\n999") {
		t.Errorf("tail: %q", tail)
	}
}

func TestOldLogsAreRemoved(t *testing.T) {
	dir := t.TempDir()
	audit := filepath.Join(dir, "audit.log")
	if err := os.WriteFile(audit, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for range 60 {
		log := buildlog.New(nil, nil)
		if _, err := log.CreateFile(dir, "demo"); err != nil {
			t.Fatal(err)
		}
		log.Close()
	}
	entries, _ := os.ReadDir(dir)
	if len(entries) != 51 || entries[0].Name() != "audit.log" {
		t.Errorf("got %d files starting with %s, want the audit log and 50 build logs", len(entries), entries[0].Name())
	}
}
