package builder

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/sandbox/launch"
	"github.com/sbxkit/sbxkit/registry"
)

const (
	defaultClones = 3
	maxClones     = 100
)

func checkClones(n int, verifying bool) error {
	switch {
	case n < 0 || n > maxClones:
		return fmt.Errorf("--clones takes 1 to %d", maxClones)
	case n == 1 && verifying:
		return fmt.Errorf("--clones takes 2 to %d here: it takes two to see that clones differ", maxClones)
	}
	return nil
}

// clone is a trial restore, made as a host would make it.
type clone struct {
	vm
	Clone
}

// privateDirs keep a job's sandboxes out of the host's lists and logs, and
// inside the directory that is swept if the job is killed.
func (j *job) privateDirs() home.Dirs {
	return home.Dirs{Data: filepath.Join(j.work.Path, "data"), Cache: filepath.Join(j.work.Path, "cache")}
}

// withClone restores spec, calls use, and stops the clone. The supervisor
// bounds the restore and on_restore.
func (j *job) withClone(ctx context.Context, stage string, spec launch.Spec, use func(*clone) error) error {
	spec.Dirs, spec.Template = j.privateDirs(), j.result.Ref.String()
	begun := time.Now()
	sandbox, err := launch.Start(ctx, spec)
	if err != nil {
		return fmt.Errorf("restoring a clone: %w", err)
	}
	c := &clone{vm{sandbox.Guest(), spec.Bundle.Config, sandbox.Explain}, Clone{Stage: stage, Recorded: spec.SmallPages, Ready: time.Since(begun)}}
	err = j.blameDisk(ctx, use(c))
	j.result.Clones = append(j.result.Clones, c.Clone)

	ctx, cancel := withDeadline(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	if console, _ := sandbox.Console(ctx); len(console) > 0 {
		output := j.log.Quiet("clone's console")
		_, _ = output.Stream().Write(console) // it cannot fail
		output.Finish()
	}
	defer sandbox.AwaitExit()
	if stopErr := sandbox.Stop(ctx); err == nil && stopErr != nil {
		return fmt.Errorf("stopping a clone: %w", stopErr)
	}
	return err
}

// check runs the template's check, if it has one. Only the first clone of a
// stage shows its output, since the others repeat it.
func (j *job) check(ctx context.Context, c *clone, what string, stage *Stage) (err error) {
	if c.config.Check == nil {
		return nil
	}
	output := j.log.Live("check")
	if n := len(j.result.Clones); n > 0 && j.result.Clones[n-1].Stage == c.Stage {
		output = j.log.Quiet("check")
	}
	begun := time.Now()
	stage.Output, err = c.run(ctx, c.config.Check, output)
	c.Check = time.Since(begun)
	if err != nil {
		if ctx.Err() == nil {
			_ = j.gate("check", false, "%v", err) // the stage reports it, with the output
		}
		return commandError("check: "+what, err, stage.Output)
	}
	return j.gate("check", true, "it succeeded in every clone that ran it")
}

// unfit makes a trial's failure a failed gate, unless the trial was cut short
// or the disk or the store was at fault for the moment.
func unfit(ctx context.Context, err error) error {
	if ctx.Err() != nil || errors.Is(err, syscall.ENOSPC) || errors.Is(err, registry.ErrTemporary) || errors.Is(err, registry.ErrDenied) {
		return err
	}
	return mark(err, ErrGate)
}
