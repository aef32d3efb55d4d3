package lazyfs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ErrUnsound means, from Pages.Fill, that pages already served may be wrong.
var ErrUnsound = errors.New("the template's files cannot be trusted")

// Pages is a template whose files are being written.
type Pages interface {
	Bundle() *snapshotfmt.Bundle
	// Fetch returns once a range of a file may be read.
	Fetch(ctx context.Context, name string, offset, length int64) error
	FetchHot(ctx context.Context) error
	// Fill makes the template whole.
	Fill(ctx context.Context) error
}

const (
	// firstClientWait covers a launcher that is killed before it connects.
	firstClientWait = 10 * time.Second
	// stopWait is how long sandboxes get to stop on hearing of a failure, before
	// their reads fail and they die less tidily.
	stopWait = 2 * time.Second
	// fillDelay leaves the network and the CPU to the first restore.
	fillDelay     = time.Second
	fillRetryWait = 5 * time.Second
)

type server struct {
	timeout time.Duration
	log     *slog.Logger
	pages   Pages

	// ctx ends with the reason why serving failed.
	ctx   context.Context
	fail  context.CancelCauseFunc
	ready chan struct{}
	hot   chan struct{} // closed when the hot set has arrived, or will not
	fill  sync.Once

	mu      sync.Mutex
	clients int
	filling bool
	unused  chan struct{} // closed for good when there is neither
}

// Serve is the body of a process that Connect launched. It returns when it has
// no clients and no fill to finish, or after it has told them of a failure: a
// page that did not come within timeout is one.
func (p Place) Serve(ctx context.Context, timeout time.Duration, log *slog.Logger, open func(context.Context) (Pages, error)) error {
	return p.serve(ctx, &server{timeout: timeout, log: log}, func(s *server) (*mounted, error) { return s.start(p.Mount, open) })
}

// ServeFile is Serve for one file that needs no downloading. A read that fails
// is a failure, and so is the end of ctx. The kernel may read readAhead bytes
// around each page that is asked for.
func (p Place) ServeFile(ctx context.Context, file File, readAhead int) error {
	return p.serve(ctx, new(server), func(s *server) (*mounted, error) {
		return &mounted{dir: p.Mount}, mountFiles(p.Mount, readAhead, File{file.Name, file.Size, readFunc(func(buf []byte, offset int64) (int, error) {
			n, err := file.ReadAt(buf, offset)
			if err != nil {
				err = fmt.Errorf("reading the %s at byte %d: %w", file.Name, offset, err)
			}
			return n, s.failRead(err)
		})})
	})
}

func (p Place) serve(ctx context.Context, s *server, start func(*server) (*mounted, error)) error {
	syscall.CloseOnExec(lockFD)
	inherited := os.NewFile(listenerFD, socketFile)
	listener, err := net.FileListener(inherited)
	inherited.Close()
	if err != nil {
		return err
	}
	defer os.Remove(p.socket())
	defer listener.Close()
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
	defer stop()

	s.ready, s.hot, s.unused = make(chan struct{}), make(chan struct{}), make(chan struct{})
	s.ctx, s.fail = context.WithCancelCause(ctx)
	go s.accept(listener)
	time.AfterFunc(firstClientWait, func() { s.update(func() bool { return true }) })

	m, err := start(s)
	if err != nil {
		s.fail(err)
	} else {
		defer m.close()
		close(s.ready)
	}
	select {
	case <-s.unused:
		return err
	case <-s.ctx.Done():
		s.awaitStop()
		return context.Cause(s.ctx)
	}
}

// start returns once all that a VMM reads whole is there.
func (s *server) start(dir string, open func(context.Context) (Pages, error)) (*mounted, error) {
	watchdog := time.AfterFunc(s.timeout, func() { s.fail(s.tooSlow("the index")) })
	pages, err := open(s.ctx)
	watchdog.Stop()
	if err != nil {
		return nil, err
	}
	s.pages = pages
	go func() {
		defer close(s.hot)
		if err := pages.FetchHot(s.ctx); err != nil {
			s.log.Warn("reading the hot set", "error", err)
		}
	}()
	bundle := pages.Bundle()
	m, err := mount(dir, bundle, s.beforeRead)
	if err != nil {
		return nil, err
	}
	for _, name := range []string{snapshotfmt.FileVMState, snapshotfmt.FileScratch} {
		// In steps, since the time allowed is for a stall, not for a large disk.
		const step = 16 << 20
		for offset := int64(0); offset < bundle.Config.Files[name].Size; offset += step {
			if err := s.fetch(name, offset, step); err != nil {
				m.close()
				return nil, err
			}
		}
	}
	return m, nil
}

func (s *server) beforeRead(name string, offset, length int64) error {
	return s.failRead(s.fetch(name, offset, length))
}

func (s *server) failRead(err error) error {
	if err != nil {
		s.fail(err)
		s.awaitStop()
	}
	return err
}

// fetch keeps trying until the timeout, unless the fault is one that lasts.
func (s *server) fetch(name string, offset, length int64) error {
	ctx, cancel := context.WithTimeout(s.ctx, s.timeout)
	defer cancel()
	var last error
	for {
		err := s.pages.Fetch(ctx, name, offset, length)
		switch {
		case err == nil:
			return nil
		case s.ctx.Err() != nil:
			return context.Cause(s.ctx)
		case ctx.Err() != nil:
			return errors.Join(s.tooSlow(fmt.Sprintf("page %d of %s", offset/snapshotfmt.PageSize, name)), last)
		case !errors.Is(err, errkind.ErrTemporary):
			return err
		}
		last = err
		time.Sleep(100 * time.Millisecond)
	}
}

func (s *server) tooSlow(what string) error {
	return errkind.Mark(fmt.Errorf("the store did not deliver %s within %v (lazy_timeout)", what, s.timeout), errkind.ErrTemporary)
}

func (s *server) awaitStop() {
	select {
	case <-s.unused:
	case <-time.After(stopWait):
	}
}

func (s *server) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			s.fail(fmt.Errorf("accepting clients: %w", err))
			return
		}
		if !s.update(func() bool { s.clients++; return false }) {
			conn.Close()
			continue
		}
		go func() {
			s.attend(conn)
			s.update(func() bool { s.clients--; return true })
			conn.Close()
		}()
	}
}

// update changes what keeps the server alive, and reports false if it is too
// late for that. If change returns true, the server may now be unused.
func (s *server) update(change func() bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.unused:
		return false
	default:
	}
	if change() && s.clients == 0 && !s.filling {
		close(s.unused)
	}
	return true
}

// attend returns when the client has gone.
func (s *server) attend(conn net.Conn) {
	ask := make([]byte, 1)
	if _, err := io.ReadFull(conn, ask); err != nil {
		return
	}
	gone := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, conn)
		close(gone)
	}()
	select {
	case <-gone:
		return
	case <-s.ready:
	case <-s.ctx.Done():
	}
	if err := context.Cause(s.ctx); err != nil {
		fmt.Fprintf(conn, "%c%v", statusFailed+errkind.Byte(err), err)
		return
	}
	if ask[0] == askFill {
		s.fill.Do(func() {
			s.update(func() bool { s.filling = true; return false })
			go s.runFill()
		})
	}
	fmt.Fprintf(conn, "%c", statusReady)
	select {
	case <-gone:
	case <-s.ctx.Done():
		fmt.Fprintln(conn, strings.ReplaceAll(context.Cause(s.ctx).Error(), "\n", ": "))
		_ = conn.(*net.UnixConn).CloseWrite()
		<-gone
	}
}

// runFill carries on after the last client has gone, but not against a fault.
// A fault harms no sandbox until it needs a page that has not come.
func (s *server) runFill() {
	defer s.update(func() bool { s.filling = false; return true })
	<-s.hot
	retry := backoff.ExponentialBackOff{InitialInterval: fillRetryWait, Multiplier: 2, MaxInterval: time.Minute}
	for wait := fillDelay; s.pause(wait); wait = retry.NextBackOff() {
		err := s.pages.Fill(s.ctx)
		if errors.Is(err, ErrUnsound) {
			s.fail(err)
		}
		if err == nil {
			return
		}
		s.log.Warn("filling", "error", err)
		if !s.hasClients() {
			return
		}
	}
}

// pause ends early when there is no sandbox to wait for. It reports whether
// the server is still sound.
func (s *server) pause(wait time.Duration) bool {
	for end := time.Now().Add(wait); time.Now().Before(end) && s.hasClients() && s.ctx.Err() == nil; {
		time.Sleep(20 * time.Millisecond)
	}
	return s.ctx.Err() == nil
}

func (s *server) hasClients() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.clients > 0
}
