package lazyfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/reexec"
	"github.com/sbxkit/sbxkit/internal/base/unixsock"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// A client sends one of these bytes. The server answers with a status byte, and
// then says nothing unless it fails.
const (
	askFill   = 'F'
	askNoFill = 'N'

	statusReady  = 'R'
	statusFailed = '0' // plus the error's errkind.Byte; text follows
)

// A server's files, and the descriptors that it inherits.
const (
	socketFile = "lazy.sock"
	lockFile   = "lazy.lock" // held for as long as a server lives
	logFile    = "lazy.log"

	listenerFD = 3
	lockFD     = 4
	// FirstFD is the descriptor at which a server finds Launch.Files.
	FirstFD = 5
)

// Place is where one template's server lives. There is at most one at a time.
type Place struct {
	// Dir exists, and is for the server's socket, lock and log.
	Dir string
	// Mount is the mount point. Its parent must be closed to other users.
	Mount string
}

// Bundle returns the bundle as the server shows it.
func (p Place) Bundle(plain snapshotfmt.Bundle) snapshotfmt.Bundle { return through(p.Mount, plain) }

// Launch says how to start a server: a program registered with reexec, which
// reads Input and calls Serve.
type Launch struct {
	Name  string
	Args  []string
	Input []byte
	Files []*os.File
}

// Connect returns once the template can be restored, starting a server if there
// is none. The server runs for as long as any copy of the returned file is
// open. A read of that file blocks until serving has failed, and then gives the
// reason, or EOF if the server was killed.
func (p Place) Connect(ctx context.Context, launch Launch, fill bool) (*os.File, error) {
	for launches := 0; ctx.Err() == nil; time.Sleep(time.Millisecond) {
		if launched, err := p.launchIfAbsent(launch); err != nil {
			return nil, fmt.Errorf("starting the page server: %w", err)
		} else if launched {
			launches++
		}
		// No answer is from a server that is ending, or has yet to listen.
		if watch, err := p.greet(ctx, fill); watch != nil || err != nil {
			return watch, err
		}
		if launches == 3 {
			log, _ := os.ReadFile(filepath.Join(p.Dir, logFile))
			return nil, fmt.Errorf("the page server ends as it starts: %s", strings.TrimSpace(string(log)))
		}
	}
	return nil, context.Cause(ctx)
}

// Join is Connect to a server that is running. It starts none.
func (p Place) Join(ctx context.Context) (*os.File, error) {
	watch, err := p.greet(ctx, false)
	if watch == nil && err == nil {
		err = errors.New("the page server has ended")
	}
	return watch, err
}

func (p Place) socket() string { return filepath.Join(p.Dir, socketFile) }

func (p Place) greet(ctx context.Context, fill bool) (*os.File, error) {
	conn, err := unixsock.Dial(p.socket())
	if err != nil {
		return nil, nil // the caller tries again
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	message := []byte{askNoFill}
	if fill {
		message[0] = askFill
	}
	if _, err = conn.Write(message); err == nil {
		_, err = io.ReadFull(conn, message)
	}
	if err != nil {
		return nil, context.Cause(ctx)
	}
	if message[0] == statusReady {
		return conn.File()
	}
	text, _ := io.ReadAll(conn)
	return nil, errkind.Mark(errors.New(strings.TrimSpace(string(text))), errkind.FromByte(message[0]-statusFailed))
}

// claim takes the server's lock, or returns nil if a server has it.
func (p Place) claim() (*os.File, error) {
	lock, err := os.OpenFile(filepath.Join(p.Dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := flock.Lock(lock, flock.TryExclusive); err != nil {
		lock.Close()
		if errors.Is(err, flock.ErrHeld) {
			return nil, nil
		}
		return nil, err
	}
	return lock, nil
}

// Running reports whether the place has a server.
func (p Place) Running() bool {
	lock, err := p.claim()
	if lock != nil {
		lock.Close()
	}
	return lock == nil && err == nil
}

// Clear removes the mount, if its server has died.
func (p Place) Clear() error {
	lock, err := p.claim()
	if lock != nil {
		defer lock.Close()
	} else if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return Unmount(p.Mount)
}

// launchIfAbsent listens on the server's behalf, so that clients can connect
// before it has started.
func (p Place) launchIfAbsent(launch Launch) (launched bool, err error) {
	lock, err := p.claim()
	if lock == nil {
		return false, err
	}
	defer lock.Close()
	os.Remove(p.socket())
	listener, err := unixsock.Listen(p.socket())
	if err != nil {
		return false, err
	}
	defer listener.Close()
	socket, err := listener.File()
	if err != nil {
		return false, err
	}
	defer socket.Close()
	log, err := os.Create(filepath.Join(p.Dir, logFile))
	if err != nil {
		return false, err
	}
	defer log.Close()

	cmd := reexec.Command(launch.Name, launch.Args...)
	cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = bytes.NewReader(launch.Input), log, append([]*os.File{socket, lock}, launch.Files...)
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return false, err
	}
	go cmd.Wait() //nolint:errcheck // this only reaps it: clients hear of a failure
	return true, nil
}
