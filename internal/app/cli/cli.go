// Package cli holds what the command-line tools share: signals, exit codes,
// --json and flag types.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/internal/base/version"
)

// Exit codes. Scripts depend on them, so they never change.
const (
	ExitFailure     = 1   // anything not named below
	ExitInvalid     = 2   // bad flags, or a broken recipe or Dockerfile
	ExitGate        = 3   // check, verify, --max-size or --max-restore failed
	ExitTemporary   = 75  // a fault that a retry may cure (EX_TEMPFAIL)
	ExitSandbox     = 125 // run or exec failed before the command gave a status
	ExitInterrupted = 130
)

// ExitError ends the program with Code. Err, when not nil, is printed.
type ExitError struct {
	Code int
	Err  error
}

func (e *ExitError) Error() string {
	if e.Err == nil {
		return fmt.Sprintf("exit status %d", e.Code)
	}
	return e.Err.Error()
}

func (e *ExitError) Unwrap() error { return e.Err }

// Usagef reports a mistake in flags or arguments.
func Usagef(format string, args ...any) error {
	return &ExitError{Code: ExitInvalid, Err: fmt.Errorf(format, args...)}
}

// Main runs root and returns the exit code. classify gives the code of an
// error that is not an *ExitError. The caller exits at once, so the signal
// handlers are left in place: removing them would delay every command's end.
func Main(root *cobra.Command, classify func(error) int) int {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	// The first signal asks for a clean end; a second one is not caught.
	context.AfterFunc(ctx, stop)

	root.Version = version.String()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.PersistentFlags().Bool("json", false, "print results as JSON")
	parsed := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		parsed = err == nil
		return err
	}

	cmd, err := root.ExecuteContextC(ctx)
	exit, explicit := errors.AsType[*ExitError](err)
	switch {
	case err == nil:
		return 0
	case explicit && exit.Err == nil:
		return exit.Code
	case !parsed:
		fmt.Fprintf(os.Stderr, "%s: %v\nUsage: %s (see --help)\n", root.Name(), err, cmd.UseLine())
		return ExitInvalid
	case ctx.Err() != nil:
		fmt.Fprintf(os.Stderr, "%s: interrupted\n", root.Name())
		return ExitInterrupted
	}
	fmt.Fprintf(os.Stderr, "%s: %v\n", root.Name(), err)
	if explicit {
		return exit.Code
	}
	return classify(err)
}

// With returns a RunE that gives run what open returns.
func With[T any](open func(*cobra.Command) (T, error), run func(*cobra.Command, T, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		opened, err := open(cmd)
		if err != nil {
			return err
		}
		return run(cmd, opened, args)
	}
}

// OnFirst is With for what open makes of the first argument.
func OnFirst[T any](open func(*cobra.Command, string) (T, error), run func(*cobra.Command, T, []string) error) func(*cobra.Command, []string) error {
	return With(func(cmd *cobra.Command) (T, error) { return open(cmd, cmd.Flags().Arg(0)) }, run)
}
