package builder

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
)

// settleTime is how long a start command that nothing waits for gets to fail.
const settleTime = time.Second

// service is the recipe's start command, which is left running.
type service struct {
	output *buildlog.Output
	// release stops watching the command, and leaves it running.
	release        context.CancelFunc
	started, ended chan struct{}
	// These are set once ended is closed.
	exited  bool
	failure error
}

// startService launches the start command, and calls fail if that dies.
func (b *build) startService(ctx context.Context, v vm, fail context.CancelCauseFunc) *service {
	s := &service{output: b.log.Live("start"), started: make(chan struct{}), ended: make(chan struct{})}
	ctx, s.release = context.WithCancel(ctx)
	command := v.command(resolve(b.recipe.Start, v.config.Process))
	command.Stdout, command.Stderr = s.output.Stream(), s.output.Stream()
	command.KeepRunning, command.Started = true, func() { close(s.started) }
	go func() {
		defer close(s.ended)
		exit, err := v.Exec(ctx, command)
		if err != nil && ctx.Err() != nil {
			return
		}
		s.exited = true
		if err := v.outcome(exit, err); err != nil {
			s.failure = &StageError{Stage: "start", Err: fmt.Errorf("%s: %w", b.place(b.recipe.Start), err), Output: s.output.Finish(), Log: b.result.Log}
			fail(s.failure)
		}
	}()
	return s
}

// await returns once the command is running.
func (s *service) await(ctx context.Context, settle bool) error {
	select {
	case <-s.started:
	case <-s.ended:
		return s.failure
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if settle {
		select {
		case <-time.After(settleTime):
		case <-ctx.Done():
		}
	}
	return context.Cause(ctx)
}

// releaseService stops watching the start command, and returns the failure to
// report: its own if it died, else err from the stages that ran beside it.
func (b *build) releaseService(s *service, err error) error {
	s.release()
	<-s.ended
	output := s.output.Finish()
	stages := b.result.Stages
	stages[slices.IndexFunc(stages, func(s Stage) bool { return s.Name == "start" })].Output = output
	if s.failure != nil {
		return s.failure
	}
	if s.exited {
		b.warn("%s has exited, so the snapshot has only what it left running", b.place(b.recipe.Start))
	}
	// Why a server is not ready is in its own output more often than in the probe's.
	if failure, ok := errors.AsType[*StageError](err); ok && failure.Stage == "ready" {
		failure.Output = strings.TrimSpace(output + "\n" + failure.Output)
	}
	return err
}
