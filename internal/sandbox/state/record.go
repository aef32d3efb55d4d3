package state

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/vmm"
)

const (
	// keptFailures is how many failed sandboxes are remembered.
	keptFailures = 100
	// lastRecordSize is room for a record with a reason and a console's end.
	lastRecordSize = 64 << 10
)

// Record is a sandbox's Info, and what reaching it and cleaning up after it take.
type Record struct {
	sandbox.Info
	// Dir is the sandbox's directory, as this process sees it.
	Dir    string   `json:"-"`
	Driver vmm.Info `json:"driver"`
	VM     vmm.Spec `json:"vm"`
	// Capabilities are what its supervisor can pass on to the agent, and do itself.
	Capabilities []string `json:"capabilities,omitempty"`
	// Source names its template by digest, if it runs on the cache's files.
	Source string `json:"source,omitempty"`
	// Volume names the state volume of a paused sandbox.
	Volume string `json:"volume,omitempty"`
}

// stored is a Record under the keys that every release reads.
type stored struct {
	fields
	Phases []storedPhase `json:"phases,omitempty"`
}

type fields Record

type storedPhase struct {
	Name string        `json:"name"`
	Took time.Duration `json:"nanos"`
}

// MarshalJSON implements json.Marshaler.
func (r Record) MarshalJSON() ([]byte, error) {
	s := stored{fields: fields(r)}
	for _, phase := range r.Phases {
		s.Phases = append(s.Phases, storedPhase(phase))
	}
	return json.Marshal(s)
}

// UnmarshalJSON implements json.Unmarshaler.
func (r *Record) UnmarshalJSON(data []byte) error {
	var s stored
	err := json.Unmarshal(data, &s)
	*r = Record(s.fields)
	for _, phase := range s.Phases {
		r.Phases = append(r.Phases, sandbox.Phase(phase))
	}
	return err
}

// Write puts the record where listings read it.
func (r Record) Write() error {
	return atomicfile.WriteJSON(filepath.Join(r.Dir, recordFile), r)
}

func read(path string) (r Record, err error) {
	err = atomicfile.ReadJSON(path, &r)
	r.Dir = filepath.Dir(path)
	return r, err
}

// Reserve takes now the room that End needs, since a full disk may be the reason for it.
func (r Record) Reserve(dirs home.Dirs) error {
	if err := os.MkdirAll(filepath.Dir(failureFile(dirs, r.ID)), 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(r.Dir, lastRecordFile), bytes.Repeat([]byte{' '}, lastRecordSize), 0o600)
}

// End removes the files of a sandbox whose VMM is gone. If the record has a
// Cause, it is kept for later commands to report.
func (r Record) End(dirs home.Dirs) error {
	_ = os.Remove(Disk(dirs, r.ID)) // the cache may have been deleted
	if r.Cause != "" && r.keep(dirs) == nil {
		all, _ := failures(dirs)
		for _, old := range all[:max(0, len(all)-keptFailures)] {
			Forget(dirs, old.ID)
		}
	}
	// Without a record, a kill from here on is not reported as a failure.
	_ = os.Remove(filepath.Join(r.Dir, recordFile))
	return os.RemoveAll(r.Dir)
}

// keep writes over the reserve, so it needs no new block.
func (r Record) keep(dirs home.Dirs) error {
	r.State, r.Ports, r.Allow = sandbox.StateFailed, nil, nil
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(filepath.Join(r.Dir, lastRecordFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	path := failureFile(dirs, r.ID)
	if err := errors.Join(err, f.Truncate(int64(len(data))), f.Close(), os.MkdirAll(filepath.Dir(path), 0o700)); err != nil {
		return err
	}
	if os.Rename(f.Name(), path) != nil { // the first release's directories may be on another filesystem
		return atomicfile.WriteUnflushed(path, data)
	}
	return nil
}

func failureFile(dirs home.Dirs, id string) string {
	return filepath.Join(dirs.Logs(), "failed", id+".json")
}

// Failure returns the record of a sandbox that failed lately.
func Failure(dirs home.Dirs, id string) (Record, error) {
	r, err := read(failureFile(dirs, id))
	r.Dir = filepath.Join(dirs.Sandboxes(), id)
	return r, err
}

// Forget removes the record of a sandbox's failure. Most have none.
func Forget(dirs home.Dirs, id string) { _ = os.Remove(failureFile(dirs, id)) }

func failures(dirs home.Dirs) (all []Record, _ error) {
	files, err := readDir(filepath.Dir(failureFile(dirs, "")))
	for _, file := range files {
		r, unread := Failure(dirs, strings.TrimSuffix(file.Name(), ".json"))
		if unread == nil {
			all = append(all, r)
		}
		err = cmp.Or(err, unreadable(unread))
	}
	return oldestFirst(all), err
}

// unreadable returns err unless it only says that there is no such record. One
// that a power cut damaged is as good as none.
func unreadable(err error) error {
	if _, failed := errors.AsType[*fs.PathError](err); failed && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func readDir(path string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(path)
	return entries, unreadable(err)
}

func oldestFirst(all []Record) []Record {
	slices.SortFunc(all, func(a, b Record) int { return a.Started.Compare(b.Started) })
	return all
}
