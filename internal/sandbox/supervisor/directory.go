package supervisor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
)

// A sandbox's directory is locked for as long as its launcher or supervisor
// lives, so one that is not locked is litter. Beside the VMM's files it holds:
const (
	controlSocket = "control.sock"
	recordFile    = "sandbox.json"
	logFile       = "supervisor.log"
)

// keptFailures is how many failed sandboxes are remembered.
const keptFailures = 100

// ErrNotFound means that no sandbox has the id.
var ErrNotFound = errkind.ErrNoSandbox

// record is a sandbox's Info, and what cleaning up after it takes.
type record struct {
	Info
	Driver vmm.Info `json:"driver"`
	VM     vmm.Spec `json:"vm"`
}

func (r *record) write(path string) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	// ext4 would flush a file that is renamed over another, and the wait is not bounded.
	if unix.Renameat2(unix.AT_FDCWD, path+".new", unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) == nil {
		return os.Remove(path + ".new")
	}
	return os.Rename(path+".new", path)
}

func readRecord(path string) (r record, err error) {
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	return r, err
}

// createDirectory returns a new sandbox's directory, open and locked.
func createDirectory(dirs home.Dirs) (*os.File, error) {
	for {
		path := filepath.Join(dirs.Sandboxes(), machine.NewID())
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

// sweep cleans up after a supervisor that died, and reports whether the sandbox is gone.
func sweep(dirs home.Dirs, id string) bool {
	path := filepath.Join(dirs.Sandboxes(), id)
	dir, err := flock.Open(path, flock.TryExclusive)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	defer dir.Close()
	machine.KillStrays(path)
	log, _ := os.ReadFile(filepath.Join(path, logFile)) // it may have died before either file was written
	r, err := readRecord(filepath.Join(path, recordFile))
	if driver, unknown := platform.Driver(r.Driver); unknown == nil {
		_ = driver.Release(r.VM) // nobody could do more about it
	}
	if err == nil || len(log) > 0 {
		r.ID = id
		r.recordFailure(dirs, strings.TrimSpace("its supervisor died\n"+printable.Text(string(log))))
	}
	_ = os.RemoveAll(path) // the next sweep tries again
	return true
}

func failureFile(dirs home.Dirs, id string) string {
	return filepath.Join(dirs.Logs(), "failed", id+".json")
}

// recordFailure keeps the reason for later commands to report, as far as the disk allows.
func (r record) recordFailure(dirs home.Dirs, reason string) {
	r.State, r.Reason, r.Ports = Failed, reason, nil
	_ = os.MkdirAll(filepath.Dir(failureFile(dirs, r.ID)), 0o700)
	_ = r.write(failureFile(dirs, r.ID))
	all := failures(dirs)
	for _, old := range all[:max(0, len(all)-keptFailures)] {
		_ = os.Remove(failureFile(dirs, old.ID))
	}
}

func failures(dirs home.Dirs) (all []Info) {
	files, _ := os.ReadDir(filepath.Dir(failureFile(dirs, ""))) // it exists only after a failure
	for _, file := range files {
		if r, err := readRecord(failureFile(dirs, strings.TrimSuffix(file.Name(), ".json"))); err == nil {
			all = append(all, r.Info)
		}
	}
	return oldestFirst(all)
}

func oldestFirst(all []Info) []Info {
	slices.SortFunc(all, func(a, b Info) int { return a.Started.Compare(b.Started) })
	return all
}

// Sweep removes what dead supervisors left, and returns the ids of the living.
func Sweep(dirs home.Dirs) ([]string, error) {
	entries, err := os.ReadDir(dirs.Sandboxes())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var ids []string
	for _, entry := range entries {
		if entry.IsDir() && !sweep(dirs, entry.Name()) {
			ids = append(ids, entry.Name())
		}
	}
	return ids, nil
}

// List describes the running sandboxes and those that failed lately, oldest first.
func List(dirs home.Dirs) ([]Info, error) {
	ids, err := Sweep(dirs)
	if err != nil {
		return nil, err
	}
	all := failures(dirs)
	for _, id := range ids {
		ending := slices.ContainsFunc(all, func(failed Info) bool { return failed.ID == id })
		if r, err := readRecord(filepath.Join(dirs.Sandboxes(), id, recordFile)); err == nil && !ending {
			all = append(all, r.Info)
		}
	}
	return oldestFirst(all), nil
}

// Open returns the sandbox, running or failed, whose id is or alone begins with id.
func Open(dirs home.Dirs, id string) (*Sandbox, error) {
	id = strings.ToLower(strings.TrimSpace(id))
	if len(id) == wire.HostnameLength && filepath.Base(id) == id {
		if r, err := readRecord(filepath.Join(dirs.Sandboxes(), id, recordFile)); err == nil && !sweep(dirs, id) {
			return &Sandbox{dirs: dirs, info: r.Info}, nil
		}
	}
	all, err := List(dirs)
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(info Info) bool { return id == "" || !strings.HasPrefix(info.ID, id) })
	switch len(all) {
	case 0:
		return nil, fmt.Errorf("%w %q: `sbxpull ps` lists them", ErrNotFound, id)
	case 1:
		return &Sandbox{dirs: dirs, info: all[0]}, nil
	}
	return nil, fmt.Errorf("%d sandboxes begin with %q: give more of the id", len(all), id)
}
