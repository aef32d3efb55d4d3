package state

import (
	"encoding/json"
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

// keptFailures is how many failed sandboxes are remembered.
const keptFailures = 100

// Record is a sandbox's Info, and what reaching it and cleaning up after it take.
type Record struct {
	sandbox.Info
	// Dir is the sandbox's directory, as this process sees it.
	Dir    string   `json:"-"`
	Driver vmm.Info `json:"driver"`
	VM     vmm.Spec `json:"vm"`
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
func (r Record) Write() error { return r.write(filepath.Join(r.Dir, recordFile)) }

func (r Record) write(path string) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return atomicfile.WriteUnflushed(path, data)
}

func read(path string) (r Record, err error) {
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	r.Dir = filepath.Dir(path)
	return r, err
}

// End removes the files of a sandbox whose VMM is gone. If the record has a
// Reason, it is kept for later commands to report, as far as the disk allows.
func (r Record) End(dirs home.Dirs) error {
	if r.Reason != "" {
		r.State, r.Ports = sandbox.StateFailed, nil
		_ = r.write(failureFile(dirs, r.ID))
		all := failures(dirs)
		for _, old := range all[:max(0, len(all)-keptFailures)] {
			Forget(dirs, old.ID)
		}
	}
	// Without a record, a kill from here on is not reported as a failure.
	_ = os.Remove(filepath.Join(r.Dir, recordFile))
	return os.RemoveAll(r.Dir)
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

func failures(dirs home.Dirs) (all []Record) {
	files, _ := os.ReadDir(filepath.Dir(failureFile(dirs, ""))) // it exists only after a failure
	for _, file := range files {
		if r, err := Failure(dirs, strings.TrimSuffix(file.Name(), ".json")); err == nil {
			all = append(all, r)
		}
	}
	return oldestFirst(all)
}

func oldestFirst(all []Record) []Record {
	slices.SortFunc(all, func(a, b Record) int { return a.Started.Compare(b.Started) })
	return all
}
