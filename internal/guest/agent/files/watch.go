package files

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	arrivals = unix.IN_CREATE | unix.IN_MOVED_TO
	watched  = arrivals | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK
)

// watcher reads inotify itself, since it must know when it has read all there is.
type watcher struct {
	*request
	fd   int
	dirs map[int]string // by watch, relative to Path
	buf  []byte
}

// watch sends events until the stream ends, or the directory is gone.
func (r *request) watch() error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return fmt.Errorf("starting a watch: %w", err)
	}
	defer unix.Close(fd)
	w := &watcher{request: r, fd: fd, dirs: map[int]string{}, buf: make([]byte, 16<<10)}
	if err := w.add(".", false); err != nil {
		return err
	}
	// Each byte in the pipe is a request to sync, and its end is the stream's.
	syncs, asked, err := os.Pipe()
	if err != nil {
		return err
	}
	defer syncs.Close()
	go func() {
		defer asked.Close()
		for _, err := r.Expect(wire.KindAck); err == nil; _, err = r.Expect(wire.KindAck) {
			_, _ = asked.Write([]byte{0}) // it fails once the watch has ended
		}
	}()
	for err = r.Send(wire.KindStarted, nil); err == nil; {
		err = w.next(syncs)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (w *watcher) next(syncs *os.File) error {
	ready := []unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLIN}, {Fd: int32(syncs.Fd()), Events: unix.POLLIN}}
	_, _ = unix.Poll(ready, -1) // after a signal, nothing is ready
	if err := w.sendQueued(); err != nil || ready[1].Revents == 0 {
		return err
	}
	if _, err := syncs.Read(w.buf[:1]); err != nil {
		return err
	}
	return w.Send(wire.KindEntry, wire.Encode(&wire.Event{Op: wire.Synced}))
}

// sendQueued stops at what was queued when it began, so a busy directory starves no sync.
func (w *watcher) sendQueued() error {
	queued, err := unix.IoctlGetInt(w.fd, unix.TIOCINQ)
	for err == nil && queued > 0 {
		var n int
		n, err = unix.Read(w.fd, w.buf)
		queued -= n
		for events := w.buf[:max(n, 0)]; err == nil && len(events) > 0; {
			field := func(i int) uint32 { return binary.NativeEndian.Uint32(events[4*i:]) } // of struct inotify_event
			end := unix.SizeofInotifyEvent + field(3)
			err = w.handle(int(int32(field(0))), field(1), string(bytes.TrimRight(events[unix.SizeofInotifyEvent:end], "\x00")))
			events = events[end:]
		}
	}
	return err
}

// handle returns io.EOF once the watched directory is gone.
func (w *watcher) handle(watch int, mask uint32, name string) error {
	dir, known := w.dirs[watch]
	path := filepath.Join(dir, name)
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return errors.New("files changed faster than their events were read, and some were lost: list the directory, and watch it again")
	case !known:
		return nil
	case mask&unix.IN_MOVE_SELF != 0:
		return errors.Join(w.send(wire.Renamed, path), io.EOF)
	case mask&unix.IN_IGNORED != 0 && dir == ".":
		return errors.Join(w.send(wire.Removed, path), io.EOF)
	case mask&unix.IN_IGNORED != 0:
		delete(w.dirs, watch)
	case name == "" && dir != ".": // its parent's watch has said so
	case mask&arrivals != 0:
		if err := w.send(wire.Created, path); err != nil || !w.Recursive || mask&unix.IN_ISDIR == 0 {
			return err
		}
		return w.addBelow(path, mask&unix.IN_CREATE != 0)
	case mask&unix.IN_MOVED_FROM != 0:
		if mask&unix.IN_ISDIR != 0 {
			w.forget(path)
		}
		return w.send(wire.Renamed, path)
	case mask&unix.IN_DELETE != 0:
		return w.send(wire.Removed, path)
	case mask&unix.IN_MODIFY != 0:
		return w.send(wire.Written, path)
	case mask&unix.IN_ATTRIB != 0:
		return w.send(wire.Chmodded, path)
	}
	return nil
}

func (w *watcher) send(op wire.EventOp, path string) error {
	event := wire.Event{Op: op, Path: path}
	if w.WithInfo && op != wire.Removed && op != wire.Renamed {
		if info, err := w.stat(filepath.Join(w.Path, path)); err == nil {
			event.Info = *info
		}
	}
	return w.Send(wire.KindEntry, wire.Encode(&event))
}

// add watches a directory. With announce, what is in it already counts as
// created, since it may have been made before the watch was.
func (w *watcher) add(dir string, announce bool) error {
	path, mask := filepath.Join(w.Path, dir), uint32(watched|unix.IN_DONT_FOLLOW)
	if dir == "." {
		mask = watched | unix.IN_MOVE_SELF
	}
	watch, err := unix.InotifyAddWatch(w.fd, path, mask)
	if errors.Is(err, unix.ENOSPC) {
		return wire.Invalidf("watching %s: there are more directories than fs.inotify.max_user_watches allows", path)
	} else if err != nil {
		return &fs.PathError{Op: "watching", Path: path, Err: err}
	}
	if w.dirs[watch] = dir; !w.Recursive {
		return nil
	}
	entries, err := os.ReadDir(path)
	for i := 0; err == nil && i < len(entries); i++ {
		child := filepath.Join(dir, entries[i].Name())
		if announce {
			err = w.send(wire.Created, child)
		}
		if err == nil && entries[i].IsDir() {
			err = w.addBelow(child, announce)
		}
	}
	return err
}

// addBelow passes over a directory that is gone already, or closed to the user.
func (w *watcher) addBelow(dir string, announce bool) error {
	err := w.add(dir, announce)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	return err
}

// forget stops watching a directory that has moved. If it is still inside, it arrives next.
func (w *watcher) forget(moved string) {
	for watch, dir := range w.dirs {
		if dir == moved || strings.HasPrefix(dir, moved+"/") {
			_, _ = unix.InotifyRmWatch(w.fd, uint32(watch)) // it may be gone
			delete(w.dirs, watch)
		}
	}
}
