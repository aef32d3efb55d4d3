// Package state keeps the records of a host's sandboxes, and cleans up after
// supervisors that died.
package state

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/overlay"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/sandbox"
)

// A sandbox's directory is locked for as long as its launcher or supervisor
// lives, so one that is not locked is litter. Beside the VMM's files it holds:
const (
	SocketFile = "control.sock"
	LogFile    = "supervisor.log"
	// OriginDir holds links to what the sandbox was restored from, as a capture does.
	OriginDir      = "origin"
	nameFile       = "name"
	recordFile     = "sandbox.json"
	lastRecordFile = "last.json"
)

// ErrAmbiguous means that several sandboxes begin with an id.
var ErrAmbiguous = errors.New("ambiguous id")

// Disk returns the path of a running sandbox's writable disk.
func Disk(dirs home.Dirs, id string) string { return filepath.Join(dirs.Disks(), id) }

// Create returns a new sandbox's directory, open and locked. id is for one that
// is resumed, whose caller holds LockPaused.
func Create(dirs home.Dirs, id string) (*os.File, error) {
	for {
		path := filepath.Join(dirs.Sandboxes(), cmp.Or(id, machine.NewID()))
		if err := os.MkdirAll(path, 0o700); err != nil {
			return nil, fmt.Errorf("making the sandbox's directory (set SBX_HOME to use another place): %w", err)
		}
		// Until it is locked, a sweep may take it for litter.
		dir, err := flock.Open(path, flock.Exclusive)
		if !errors.Is(err, fs.ErrNotExist) {
			return dir, err
		}
	}
}

// Gone reports whether the sandbox in a directory has ended, and cleans up if
// its supervisor could not.
func Gone(dirs home.Dirs, path string) bool {
	dir, err := flock.Open(path, flock.TryExclusive)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer dir.Close()
	machine.KillStrays(path)
	log, _ := os.ReadFile(filepath.Join(path, LogFile)) // it may have died before either file was written
	r, err := read(filepath.Join(path, recordFile))
	if driver, unknown := platform.Driver(r.Driver); unknown == nil {
		_ = driver.Release(r.VM) // nobody could do more about it
	}
	r.ID, r.Dir = filepath.Base(path), path
	if _, notPaused := FindPaused(dirs, r.ID); notPaused != nil && (err == nil || len(log) > 0) {
		if r.Cause = sandbox.CauseKilled; len(log) > 0 {
			r.Cause = sandbox.CauseError
		}
		r.Reason = strings.TrimSpace("its supervisor died\n" + printable.Text(string(log)))
	}
	_ = r.End(dirs) // the next sweep tries again
	return true
}

// Sweep removes what dead supervisors left, and returns the directories of the living.
func Sweep(dirs home.Dirs) (living []string, _ error) {
	for _, parent := range []string{dirs.Sandboxes(), dirs.OldSandboxes()} {
		entries, err := readDir(parent)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if path := filepath.Join(parent, entry.Name()); entry.IsDir() && !Gone(dirs, path) {
				living = append(living, path)
			}
		}
	}
	capture.Sweep(dirs)
	_ = overlay.Sweep(dirs.Views()) // the next sweep tries again
	disks, err := readDir(dirs.Disks())
	for _, disk := range disks { // a disk is made after its directory
		if _, err := os.Stat(filepath.Join(dirs.Sandboxes(), disk.Name())); errors.Is(err, fs.ErrNotExist) {
			_ = os.Remove(Disk(dirs, disk.Name()))
		}
	}
	return living, err
}

// List describes the running and paused sandboxes, and those that failed lately, oldest first.
func List(dirs home.Dirs) ([]Record, error) {
	living, err := Sweep(dirs)
	if err != nil {
		return nil, err
	}
	// The living are read first, so that one which ends meanwhile is not missed.
	var all []Record
	for _, dir := range living {
		if r, err := read(filepath.Join(dir, recordFile)); err == nil {
			all = append(all, r)
		} else if unreadable(err) != nil {
			return nil, err
		}
	}
	paused, err := ListPaused(dirs)
	if err != nil {
		return nil, err
	}
	failed, err := failures(dirs)
	// A pause that is written is whole, and a resume counts only once it has removed that.
	for _, r := range append(failed, paused...) {
		all = append(slices.DeleteFunc(all, func(other Record) bool { return other.ID == r.ID }), r)
	}
	return oldestFirst(all), err
}

// Find returns the sandbox that has this id or name, or whose id alone begins so.
func Find(dirs home.Dirs, id string) (Record, error) {
	id = strings.ToLower(strings.TrimSpace(id))
	if wire.IsID(id) {
		if r, err := FindPaused(dirs, id); err == nil {
			return r, nil
		}
		if r, err := read(filepath.Join(dirs.Sandboxes(), id, recordFile)); err == nil && !Gone(dirs, r.Dir) {
			return r, nil
		}
	}
	all, err := List(dirs)
	if err != nil {
		return Record{}, err
	}
	// Only those that failed share a name with another.
	named := slices.DeleteFunc(slices.Clone(all), func(r Record) bool { return id == "" || !strings.EqualFold(r.Name, id) })
	if i := slices.IndexFunc(named, func(r Record) bool { return r.State != sandbox.StateFailed }); i >= 0 {
		return named[i], nil
	} else if len(named) > 0 {
		return named[len(named)-1], nil
	}
	all = slices.DeleteFunc(all, func(r Record) bool { return id == "" || !strings.HasPrefix(r.ID, id) })
	switch len(all) {
	case 0:
		return Record{}, fmt.Errorf("%w %q: `sbxpull ps` lists them", sandbox.ErrNoSandbox, id)
	case 1:
		return all[0], nil
	}
	return Record{}, errkind.Mark(fmt.Errorf("%d sandboxes begin with %q: give more of the id", len(all), id), ErrAmbiguous)
}
