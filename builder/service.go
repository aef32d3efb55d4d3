package builder

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/guest"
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
	command.Detach, command.Service, command.Init, command.Started = true, true, b.recipe.PID1, func(int) { close(s.started) }
	go func() {
		defer close(s.ended)
		exit, err := v.Exec(ctx, command)
		if err != nil && ctx.Err() != nil {
			return
		}
		s.exited = true
		if err := b.serviceOutcome(v, exit, err); err != nil {
			s.failure = &StageError{Stage: "start", Err: fmt.Errorf("%s: %w", b.place(b.recipe.Start), err), Output: s.output.Finish(), Log: b.result.Log}
			fail(s.failure)
		}
	}()
	return s
}

// pid1Advice is for a start command that has ended by itself, and may have for this reason.
const pid1Advice = "if it must be process 1, as an init system must, set pid1: true"

func (b *build) serviceOutcome(v vm, exit guest.Exit, err error) error {
	outcome := v.outcome(exit, err)
	switch {
	case outcome == nil && b.recipe.PID1:
		return errors.New("it has exited, and with pid1: true that ends all that it started: keep it in the foreground")
	case outcome == nil || err != nil || b.recipe.PID1 || exit.Signal != 0 || exit.OutOfMemory || exit.DiskFull:
		return outcome
	}
	return fmt.Errorf("%w (%s)", outcome, pid1Advice)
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
		return pace.Sleep(ctx, settleTime)
	}
	return context.Cause(ctx)
}

// releaseService stops watching the start command, and returns the failure to
// report: its own if it died, else err from the stages that ran beside it.
func (b *build) releaseService(ctx context.Context, v vm, s *service, err error) error {
	s.release()
	<-s.ended
	output := s.output.Finish()
	stages := b.result.Stages
	stages[slices.IndexFunc(stages, func(s Stage) bool { return s.Name == "start" })].Output = output
	if s.failure != nil {
		return s.failure
	}
	if s.exited {
		b.warn("%s has exited, so the snapshot has only what it left running (%s)", b.place(b.recipe.Start), pid1Advice)
		err = withNote(err, fmt.Errorf("the start command has exited: %s", pid1Advice))
	}
	if victim := oomKilled(ctx, v); victim != "" {
		note := fmt.Errorf("%s, a process of the start command, ran out of memory: raise the recipe's memory", victim)
		b.warn("%v", note)
		err = withNote(err, note)
	}
	// Why a server is not ready is in its own output more often than in the probe's.
	if failure, ok := errors.AsType[*StageError](err); ok && failure.Stage == "ready" {
		failure.Output = strings.TrimSpace(output + "\n" + failure.Output)
	}
	return err
}

// oomKilled names a process of the start command that was killed for lack of memory.
func oomKilled(ctx context.Context, v vm) string {
	ctx, cancel := withDeadline(ctx, 10*time.Second)
	defer cancel()
	table, _ := v.Processes(ctx) // a guest that cannot answer fails elsewhere
	for _, p := range slices.Backward(table) {
		if p.Exec.Service {
			return printable.Text(p.Exit.OOMKilled)
		}
	}
	return ""
}

// withNote adds a likely cause to the failure of a stage. Either may be nil.
func withNote(err, note error) error {
	if failure, ok := errors.AsType[*StageError](err); ok && note != nil {
		failure.Err = fmt.Errorf("%w; %w", failure.Err, note)
	}
	return err
}

// checkNetwork fails a template that is meant to have a network, on a kernel that has none.
func (b *build) checkNetwork(offline error) error {
	if offline == nil || len(b.recipe.Allow) > 0 {
		return offline
	}
	b.warn("%v", offline)
	return nil
}
