package room

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
)

const (
	// ledgerFile is an array of entries, in which one with no id is vacant. It is
	// never flushed, since no sandbox outlives a power cut.
	ledgerFile = "room.v1"
	entrySize  = 64
	// lockPatience is far above the microseconds for which the ledger is held.
	lockPatience = 10 * time.Second
)

// Entry is one sandbox in the ledger. Sizes are in bytes.
type Entry struct {
	ID string
	// CPUs and Memory are the guest's.
	CPUs, Memory int64
	// Private is the memory that it alone holds. Shared is what it maps of the memory
	// file that Template stands for.
	Private, Shared, Template int64
	// Disk is what its writable disk holds, or until Measured, is about to.
	Disk     int64
	Measured bool
	// Warm says that it waits in a pool.
	Warm bool

	// pending says that it is not admitted until waiting ones have given way.
	pending bool
	// written tells a resumed sandbox from the one that had its id.
	written int64
}

func (e *Entry) numbers() [6]*int64 {
	return [...]*int64{&e.Memory, &e.Private, &e.Shared, &e.Template, &e.Disk, &e.written}
}

func (e *Entry) flags() [3]*bool { return [...]*bool{&e.Measured, &e.Warm, &e.pending} }

func (e *Entry) encode() []byte {
	data := make([]byte, 16, entrySize)
	copy(data[:wire.HostnameLength], e.ID)
	binary.LittleEndian.PutUint16(data[12:], uint16(e.CPUs))
	for i, set := range e.flags() {
		if *set {
			data[14] |= 1 << i
		}
	}
	for _, n := range e.numbers() {
		data = binary.LittleEndian.AppendUint64(data, uint64(*n))
	}
	return data
}

func (e *Entry) decode(data []byte) {
	id := string(data[:wire.HostnameLength])
	if !wire.IsID(id) {
		return
	}
	e.ID, e.CPUs = id, int64(binary.LittleEndian.Uint16(data[12:]))
	for i, set := range e.flags() {
		*set = data[14]&(1<<i) != 0
	}
	for i, n := range e.numbers() {
		*n = int64(binary.LittleEndian.Uint64(data[16+8*i:]))
	}
}

// ledger is the file while it is locked.
type ledger struct {
	file    *os.File
	entries []Entry
}

// withLedger calls use while no other process or goroutine can. With os.O_CREATE
// as flag it makes a missing ledger, which a supervisor must not: its home may be
// being deleted.
func withLedger(ctx context.Context, dirs home.Dirs, flag int, use func(*ledger) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, lockPatience, errkind.Mark(errors.New("a suspended process may hold it"), errkind.ErrTemporary))
	defer cancel()
	file, err := flock.Wait(ctx, filepath.Join(dirs.Data, ledgerFile), flag, nil)
	if err != nil {
		return fmt.Errorf("counting this host's sandboxes: %w", err)
	}
	defer file.Close()
	// Closing is not enough while a child that is being started has a copy.
	defer unix.Flock(int(file.Fd()), unix.LOCK_UN) //nolint:errcheck // Close follows
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Mode().Perm() != 0o600 { // whoever can read it can hold its lock
		_ = file.Chmod(0o600)
	}
	l := &ledger{file, make([]Entry, info.Size()/entrySize)}
	data := make([]byte, len(l.entries)*entrySize)
	if _, err := file.ReadAt(data, 0); err != nil {
		return err
	}
	for i := range l.entries {
		l.entries[i].decode(data[i*entrySize:])
	}
	return use(l)
}

func (l *ledger) index(id string) int {
	return slices.IndexFunc(l.entries, func(e Entry) bool { return e.ID == id })
}

func (l *ledger) write(i int, e Entry) error {
	_, err := l.file.WriteAt(e.encode(), int64(i)*entrySize)
	return err
}

func (l *ledger) put(e Entry) error {
	i := l.index(e.ID)
	if i < 0 {
		i = l.index("")
	}
	if i < 0 {
		i = len(l.entries)
	}
	e.written = time.Now().UnixNano()
	return l.write(i, e)
}

// Report is how a supervisor keeps its entry true. Once ctx has ended it writes
// nothing, so that it cannot undo a Leave.
func Report(ctx context.Context, dirs home.Dirs, e Entry) error {
	return withLedger(ctx, dirs, os.O_RDWR, func(l *ledger) error {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		return l.put(e)
	})
}

// Leave gives back a sandbox's room. Its directory must still be locked. If it
// fails, the entry goes when the room is next needed.
func Leave(dirs home.Dirs, id string) {
	_ = withLedger(context.Background(), dirs, os.O_RDWR, func(l *ledger) error {
		if i := l.index(id); i >= 0 {
			return l.write(i, Entry{})
		}
		return nil
	})
}

// dropDead removes the entries, and the files, of sandboxes whose supervisors
// were killed. It costs a few system calls for each sandbox, so only a start that
// would otherwise be refused pays for it.
func dropDead(ctx context.Context, dirs home.Dirs) error {
	var dead []Entry
	if err := withLedger(ctx, dirs, os.O_CREATE, func(l *ledger) error { dead = l.entries; return nil }); err != nil {
		return err
	}
	dead = slices.DeleteFunc(dead, func(e Entry) bool { return e.ID == "" || !state.Gone(dirs, filepath.Join(dirs.Sandboxes(), e.ID)) })
	if len(dead) == 0 {
		return nil
	}
	return withLedger(ctx, dirs, os.O_CREATE, func(l *ledger) (err error) {
		for i, e := range l.entries {
			if slices.Contains(dead, e) {
				err = errors.Join(err, l.write(i, Entry{}))
			}
		}
		return err
	})
}
