package state

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/vmm"
)

// A paused sandbox is a capture with a record, in a directory named by its id.
// That appears by one rename, and goes by one.

func pausedDir(dirs home.Dirs, id string) string { return filepath.Join(dirs.Paused(), id) }

// Pause makes c the paused sandbox that r describes. Once it has returned nil, that
// survives a power cut. Otherwise there is none.
func (r Record) Pause(dirs home.Dirs, c *capture.Capture) error {
	temp, err := capture.NewTemp(dirs)
	if err != nil {
		return err
	}
	defer temp.Close()
	if c, err = c.Link(temp.Dir); err != nil { // its maker may still be pushing it
		return err
	}
	r.Dir, r.Volume = c.Dir, c.Options.State
	r.State, r.Expires, r.PID, r.VMMPID, r.VM = sandbox.StatePaused, time.Time{}, 0, 0, vmm.Spec{}
	if err := cmp.Or(r.Write(), os.MkdirAll(dirs.Paused(), 0o700), c.Flush()); err != nil {
		return err
	}
	if err := os.Rename(c.Dir, pausedDir(dirs, r.ID)); err != nil {
		return err
	}
	if err := errors.Join(atomicfile.Flush(dirs.Paused()), atomicfile.Flush(dirs.Data)); err != nil {
		return errors.Join(err, Unpause(dirs, r.ID))
	}
	return nil
}

// Unpause gives a paused sandbox's files to the next sweep. It is no error if there is none.
func Unpause(dirs home.Dirs, id string) error {
	if _, err := os.Stat(pausedDir(dirs, id)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := os.MkdirAll(dirs.Captures(), 0o700); err != nil {
		return err
	}
	return os.Rename(pausedDir(dirs, id), filepath.Join(dirs.Captures(), rand.Text()))
}

// FindPaused returns the record of a paused sandbox, or fs.ErrNotExist.
func FindPaused(dirs home.Dirs, id string) (Record, error) {
	return read(filepath.Join(pausedDir(dirs, id), recordFile))
}

// ListPaused describes the paused sandboxes. One whose record is damaged is
// listed by its id, so that it can be removed.
func ListPaused(dirs home.Dirs) (all []Record, _ error) {
	entries, err := readDir(dirs.Paused())
	for _, entry := range entries {
		if !wire.IsID(entry.Name()) { // a lock
			continue
		}
		r, unread := FindPaused(dirs, entry.Name())
		if err = cmp.Or(err, unreadable(unread)); !errors.Is(unread, fs.ErrNotExist) {
			r.ID, r.State = entry.Name(), sandbox.StatePaused
			all = append(all, r)
		}
	}
	return all, err
}

// LockPaused keeps others from resuming, reading or removing the paused sandbox
// with this id, whether or not there is one, until the result is closed.
func LockPaused(ctx context.Context, dirs home.Dirs, id string) (io.Closer, error) {
	if err := os.MkdirAll(dirs.Paused(), 0o700); err != nil {
		return nil, err
	}
	lock, err := flock.Wait(ctx, filepath.Join(dirs.Paused(), "."+id), os.O_CREATE, nil)
	return removing{lock}, err
}

type removing struct{ *os.File }

func (f removing) Close() error { return errors.Join(os.Remove(f.Name()), f.File.Close()) }

// CheckVolume refuses a state volume that a paused sandbox, other than id, has mounted.
func CheckVolume(dirs home.Dirs, name, id string) error {
	paused, err := ListPaused(dirs)
	for _, r := range paused {
		if r.Volume == name && r.ID != id {
			return fmt.Errorf("state volume %s: %w by the paused sandbox %s: resume or stop that one", name, sandbox.ErrVolumeInUse, r.ID)
		}
	}
	return err
}

// TakeName gives a starting sandbox a name that no other has, running or paused.
func TakeName(dirs home.Dirs, id, name string) error {
	lock, err := flock.Open(dirs.Sandboxes(), flock.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	holders := map[string]string{}
	files, _ := readDir(dirs.Sandboxes()) // it is open
	for _, file := range files {
		dir := filepath.Join(dirs.Sandboxes(), file.Name())
		if held, _ := os.ReadFile(filepath.Join(dir, nameFile)); strings.EqualFold(string(held), name) && !Gone(dirs, dir) {
			holders[file.Name()] = name
		}
	}
	paused, err := ListPaused(dirs)
	for _, r := range paused {
		holders[r.ID] = r.Name
	}
	for holder, held := range holders {
		if holder != id && strings.EqualFold(held, name) {
			return errkind.Mark(fmt.Errorf("sandbox %s has the name %s: stop it, or choose another", holder, name), errkind.ErrConflict)
		}
	}
	return cmp.Or(err, os.WriteFile(filepath.Join(dirs.Sandboxes(), id, nameFile), []byte(name), 0o600))
}
