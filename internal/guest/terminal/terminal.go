// Package terminal lends the user's terminal to a program in a guest.
package terminal

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"

	"github.com/sbxkit/sbxkit/internal/guest"
)

// Is reports whether f is a terminal.
func Is(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// Attach describes this process's terminal and follows its size. With raw set,
// keys such as Ctrl-C go to the guest until detach is called. Without a terminal
// the size is 80 by 24.
func Attach(raw bool) (t *guest.Terminal, detach func(), err error) {
	restore := func() {}
	if raw && Is(os.Stdin) {
		state, err := term.MakeRaw(int(os.Stdin.Fd()))
		if err != nil {
			return nil, nil, fmt.Errorf("putting the terminal in raw mode: %w", err)
		}
		restore = func() { _ = term.Restore(int(os.Stdin.Fd()), state) } // it may have hung up
	}
	changed, resize, done := make(chan os.Signal, 1), make(chan guest.WindowSize), make(chan struct{})
	signal.Notify(changed, syscall.SIGWINCH)
	go func() {
		for range changed {
			select {
			case resize <- size():
			case <-done:
			}
		}
	}()
	return &guest.Terminal{Size: size(), Resize: resize}, func() {
		signal.Stop(changed)
		close(changed)
		close(done)
		restore()
	}, nil
}

func size() guest.WindowSize {
	for _, f := range []*os.File{os.Stdout, os.Stdin, os.Stderr} {
		if cols, rows, err := term.GetSize(int(f.Fd())); err == nil && rows > 0 && cols > 0 {
			return guest.WindowSize{Rows: rows, Cols: cols}
		}
	}
	return guest.WindowSize{Rows: 24, Cols: 80}
}

// Env returns TERM for a guest's PTY. Images rarely describe the newer
// terminals, all of which can act as an xterm.
func Env() string {
	if os.Getenv("TERM") == "dumb" {
		return "TERM=dumb"
	}
	return "TERM=xterm-256color"
}

// Shell is a command that runs the best shell in an image.
func Shell() []string {
	return []string{"/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"}
}
