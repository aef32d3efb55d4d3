package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/builder/internal/workdir"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/progress"
	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// The deadlines of the stages that a recipe does not set. They are far above
// real use, and only end what is stuck.
const (
	shortStage = 15 * time.Minute
	longStage  = 3 * time.Hour
)

// job is what a build and a verification share: a work directory, a log, and
// a result that their stages fill in.
type job struct {
	dirs home.Dirs
	// cacheDir holds work, and what one build keeps for the next.
	cacheDir string
	work     *workdir.Dir
	stores   stores
	secrets  *redact.Set
	screen   io.Writer
	log      *buildlog.Log
	begun    time.Time
	result   *Result
	// template is the one that result describes, once there is one.
	template *snapshotfmt.Template
}

func newJob(ctx context.Context, homeDir, cacheDir string, screen io.Writer, secrets *redact.Set) (*job, error) {
	if screen == nil {
		screen = io.Discard
	}
	j := &job{secrets: secrets, screen: screen, log: buildlog.New(screen, secrets), begun: time.Now(), result: &Result{Version: ResultVersion}}
	var err error
	if j.stores, err = openStores(homeDir, j.log.Printf); err != nil {
		return nil, err
	}
	j.dirs = j.stores.dirs
	if j.cacheDir, err = filepath.Abs(cmp.Or(cacheDir, j.dirs.Builds())); err != nil {
		return nil, err
	}
	if j.work, err = workdir.New(ctx, filepath.Join(j.cacheDir, "work")); err != nil {
		return nil, j.blameDisk(ctx, fmt.Errorf("making a work directory: %w", err))
	}
	return j, nil
}

// openLog starts the log file. Work that runs no guest leaves none.
func (j *job) openLog() {
	if j.result.Log != "" {
		return
	}
	var err error
	if j.result.Log, err = j.log.CreateFile(j.dirs.Logs(), j.result.Ref.Name()); err != nil {
		j.warn("there is no log file: %v", err)
	}
}

// finish cleans up, and returns the result and err with no secret in them.
func (j *job) finish(err error) (*Result, error) {
	if closeErr := j.work.Close(); closeErr != nil {
		j.warn("the next build will remove what is left of %s: %v", j.work.Path, closeErr)
	}
	defer j.log.Close()
	j.result.Duration = time.Since(j.begun)
	if err == nil {
		return j.result, nil
	}
	failure := &Failure{Cause: err.Error()}
	if stage, ok := errors.AsType[*StageError](err); ok {
		failure = &Failure{Stage: stage.Stage, Cause: stage.Err.Error(), Output: stage.Output}
	}
	failure.Cause = j.secrets.MaskString(failure.Cause)
	j.result.Failure = failure
	j.log.Record("%v", err)
	return j.result, errkind.Mark(errors.New(j.secrets.MaskString(err.Error())), err)
}

// subdir makes a new directory in the work directory.
func (j *job) subdir() (string, error) { return os.MkdirTemp(j.work.Path, "") }

func (j *job) warn(format string, args ...any) {
	text := j.secrets.MaskString(fmt.Sprintf(format, args...))
	j.result.Warnings = append(j.result.Warnings, text)
	j.log.Printf("warning: %s", text)
}

// bar shows a transfer's progress.
func (j *job) bar(label string) *progress.Bar { return progress.New(j.screen, "    "+label) }

// deadlineError ends a stage or a command that took too long.
type deadlineError time.Duration

func (e deadlineError) Error() string { return "timed out after " + time.Duration(e).String() }

func withDeadline(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if limit == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, limit, deadlineError(limit))
}

// stage runs do, times it, and names it in any failure. A limit of zero is
// for a stage whose parts have deadlines of their own.
func (j *job) stage(ctx context.Context, name string, limit time.Duration, do func(context.Context, *Stage) error) error {
	ctx, cancel := withDeadline(ctx, limit)
	defer cancel()
	j.log.Printf("==> %s", name)
	stage, begun, before := Stage{Name: name}, time.Now(), len(j.result.Stages)
	err := context.Cause(ctx)
	if err == nil {
		err = do(ctx, &stage)
	}
	stage.Duration = time.Since(begun)
	for _, inner := range j.result.Stages[before:] {
		stage.Duration -= inner.Duration
	}
	j.result.Stages = slices.Insert(j.result.Stages, before, stage)
	if err != nil {
		return j.stageError(ctx, name, err)
	}
	if stage.Note != "" {
		j.log.Printf("    %s (%.1fs)", stage.Note, stage.Duration.Seconds())
	}
	return nil
}

func (j *job) stageError(ctx context.Context, name string, err error) error {
	failure, ok := errors.AsType[*StageError](err)
	if !ok {
		failure = &StageError{Err: err}
	}
	if failure.Stage != "" {
		return j.blameDisk(ctx, failure)
	}
	failure.Stage, failure.Log = name, j.result.Log
	// What is cut short reports a symptom, such as "context canceled".
	if cause := context.Cause(ctx); cause != nil && !errors.Is(failure.Err, cause) {
		failure.Err = cause
	}
	failure.Err = j.blameDisk(ctx, failure.Err)
	return failure
}
