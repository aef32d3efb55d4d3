package builder

import (
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// ResultVersion is the version of a Result's JSON. Fields may be added within one.
const ResultVersion = 1

// Result describes a build or a verification, as far as it got.
type Result struct {
	Version int          `json:"version"`
	Ref     registry.Ref `json:"ref"`
	// Digest identifies the template.
	Digest digest.Digest `json:"digest,omitempty"`
	// Unchanged means that the inputs were those of the last build, which stands.
	Unchanged bool `json:"unchanged,omitempty"`
	// Failure is set when an error is returned with the Result.
	Failure *Failure `json:"failure,omitempty"`

	Duration time.Duration `json:"durationNanos"`
	Stages   []Stage       `json:"stages"`
	Steps    []Step        `json:"steps,omitempty"`

	Config *snapshotfmt.Config `json:"config,omitempty"`
	Size   snapshotfmt.Stats   `json:"size,omitzero"`
	// Memory describes every page of guest memory, in order.
	Memory []snapshotfmt.PageRun `json:"-"`
	// Base is the template whose packs were inherited, and Changes is the difference from it.
	Base    registry.Ref `json:"base,omitzero"`
	Changes *Difference  `json:"changes,omitempty"`

	Clones   []Clone          `json:"clones,omitempty"`
	Gates    []Gate           `json:"gates,omitempty"`
	Verified bool             `json:"verified,omitempty"`
	Signed   bool             `json:"signed,omitempty"`
	Push     *registry.Result `json:"push,omitempty"`

	Warnings []string `json:"warnings,omitempty"`
	// Log is the path of the file with the guest's console and all other output.
	Log string `json:"log,omitempty"`
}

// Failure says where and why work stopped.
type Failure struct {
	Stage string `json:"stage,omitempty"`
	Cause string `json:"cause"`
	// Output is the guest's last lines.
	Output string `json:"output,omitempty"`
}

// Stage is one timed part of the work.
type Stage struct {
	Name     string        `json:"name"`
	Duration time.Duration `json:"durationNanos"`
	Note     string        `json:"note,omitempty"`
	// Output is the last lines of the stage's command.
	Output string `json:"output,omitempty"`
}

// Step is one instruction of a Dockerfile.
type Step struct {
	Line        int    `json:"line"`
	Instruction string `json:"instruction"`
	Cached      bool   `json:"cached"`
	// Reason says why the step was not cached.
	Reason   string        `json:"reason,omitempty"`
	Duration time.Duration `json:"durationNanos"`
	Size     int64         `json:"size"` // of its layer
}

// Clone is one trial restore.
type Clone struct {
	// Stage is "rehearsal" or "verify".
	Stage string `json:"stage"`
	// Recorded clones ran with every page fault traced, which is slow.
	Recorded bool `json:"recorded,omitempty"`
	// Ready is the time from launching the VMM to ready.
	Ready time.Duration `json:"readyNanos"`
	// Check is how long the check then took, if it ran.
	Check time.Duration `json:"checkNanos,omitempty"`
}

// Gate is a condition that the template had to meet.
type Gate struct {
	Name   string `json:"name"`
	Passed bool   `json:"passed"`
	Detail string `json:"detail"`
}

// RestoreTime is the median time to ready of the last stage's clones, those
// that were recorded apart. It is zero if there are none.
func (r *Result) RestoreTime() time.Duration {
	var times []time.Duration
	for _, c := range r.Clones {
		if !c.Recorded && c.Stage == r.Clones[len(r.Clones)-1].Stage {
			times = append(times, c.Ready)
		}
	}
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[len(times)/2]
}
