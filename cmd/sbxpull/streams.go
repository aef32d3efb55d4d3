package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/guest/terminal"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// As in a shell.
const (
	exitCannotRun = 126
	exitNotFound  = 127
)

// streamFlags say how a command's input and output are connected.
type streamFlags struct {
	interactive, tty, noStdin bool
	maxOutput                 int64
}

func (s *streamFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.BoolVarP(&s.interactive, "interactive", "i", false, "pass on input from a terminal too; a pipe or a file always is")
	f.BoolVarP(&s.tty, "tty", "t", false, "run the command on a terminal")
	f.BoolVarP(&s.noStdin, "no-stdin", "n", false, "give the command no input")
	f.Var(cli.Size(&s.maxOutput), "max-output", "kill a command that writes more than this (default: no limit, or 16MiB with --json)")
	cmd.MarkFlagsMutuallyExclusive("interactive", "no-stdin")
}

// exec runs command on this process's streams, and returns its status as a *cli.ExitError.
func (s *streamFlags) exec(cmd *cobra.Command, sandbox *host.Sandbox, command host.Command) error {
	command.Stdout, command.Stderr, command.MaxOutput = cmd.OutOrStdout(), cmd.ErrOrStderr(), s.maxOutput
	if s.interactive || !s.noStdin && !terminal.Is(os.Stdin) && !isNull(os.Stdin) {
		command.Stdin = cmd.InOrStdin()
	}
	var stdout, stderr strings.Builder
	if cli.JSON(cmd) {
		command.Stdout, command.Stderr, command.MaxOutput = &stdout, &stderr, cmp.Or(s.maxOutput, 16*units.MiB)
	}
	exit, err := s.onTerminal(cmd, sandbox, command)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return &cli.ExitError{Code: exitNotFound, Err: err}
	case errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOEXEC):
		return &cli.ExitError{Code: exitCannotRun, Err: err}
	case errors.Is(err, host.ErrOutputLimit) && cli.JSON(cmd):
		result := map[string]string{"error": err.Error(), "stdout": stdout.String(), "stderr": stderr.String()}
		return sandboxFailure(errors.Join(err, cli.Print(cmd, result, nil)))
	case err != nil:
		return sandboxFailure(err)
	case cli.JSON(cmd):
		result := struct {
			host.Exit
			Stdout string `json:"stdout"`
			Stderr string `json:"stderr"`
		}{exit, stdout.String(), stderr.String()}
		if err := cli.Print(cmd, result, nil); err != nil {
			return sandboxFailure(err)
		}
	case exit.OutOfMemory:
		fmt.Fprintln(cmd.ErrOrStderr(), "sbxpull: the guest ran out of memory: raise `memory` in the recipe")
	case exit.DiskFull:
		fmt.Fprintln(cmd.ErrOrStderr(), "sbxpull: the guest's disk is full: raise `disk` in the recipe")
	}
	if exit.Code != 0 {
		return &cli.ExitError{Code: exit.Code}
	}
	return nil
}

// onTerminal has given the terminal back by the time it returns.
func (s *streamFlags) onTerminal(cmd *cobra.Command, sandbox *host.Sandbox, command host.Command) (host.Exit, error) {
	if s.tty {
		t, detach, err := terminal.Attach(s.interactive)
		if err != nil {
			return host.Exit{}, err
		}
		defer detach()
		command.Terminal = (*host.Terminal)(t)
		command.Env = append([]string{terminal.Env()}, command.Env...)
	}
	return sandbox.Exec(cmd.Context(), command)
}

func isNull(f *os.File) bool {
	info, err := f.Stat()
	null, nullErr := os.Stat(os.DevNull)
	return err != nil || nullErr == nil && os.SameFile(info, null)
}

// sandboxFailure keeps our failures apart from the command's own statuses.
func sandboxFailure(err error) error {
	_, fromGuest := errors.AsType[*wire.Failure](err)
	if _, coded := errors.AsType[*cli.ExitError](err); err == nil || coded || errors.Is(err, host.ErrInvalidOption) && !fromGuest {
		return err
	}
	return &cli.ExitError{Code: cli.ExitSandbox, Err: err}
}
