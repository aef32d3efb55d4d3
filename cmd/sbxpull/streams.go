package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/guest/terminal"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// As in a shell.
const (
	exitTimedOut  = 124
	exitCannotRun = 126
	exitNotFound  = 127
)

// streamFlags say how a command's input and output are connected.
type streamFlags struct {
	interactive, tty, noStdin bool
	maxOutput                 int64
	timeout                   time.Duration
}

func (s *streamFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.BoolVarP(&s.interactive, "interactive", "i", false, "pass on input from a terminal too; a pipe or a file always is")
	f.BoolVarP(&s.tty, "tty", "t", false, "run the command on a terminal")
	f.BoolVarP(&s.noStdin, "no-stdin", "n", false, "give the command no input")
	f.Var(cli.Size(&s.maxOutput), "max-output", "kill a command that writes more than this (default: no limit, or 16MiB with --json)")
	f.Var(cli.Duration(&s.timeout), "timeout", "kill the command's process group after this long, and exit with 124")
	cmd.MarkFlagsMutuallyExclusive("interactive", "no-stdin")
}

// exec runs command on this process's streams, and returns its status as a *cli.ExitError.
func (s *streamFlags) exec(cmd *cobra.Command, sandbox *host.Sandbox, command host.Command) error {
	if s.interactive || !s.noStdin && !terminal.Is(os.Stdin) && !isNull(os.Stdin) {
		command.Stdin = cmd.InOrStdin()
	}
	return s.follow(cmd, func(a host.Attachment) (host.Exit, error) {
		command.Stdout, command.Stderr, command.MaxOutput, command.Timeout = a.Stdout, a.Stderr, a.MaxOutput, s.timeout
		return s.onTerminal(cmd, sandbox, command)
	})
}

// spawn starts command detached, and prints its pid.
func (s *streamFlags) spawn(cmd *cobra.Command, sandbox *host.Sandbox, command host.Command) error {
	command.OpenStdin, command.Timeout = s.interactive, s.timeout
	if s.tty {
		t, detach, _ := terminal.Attach(false) // only raw mode can fail
		detach()
		command.Terminal, command.Env = &host.Terminal{Size: t.Size}, append([]string{terminal.Env()}, command.Env...)
	}
	pid, err := sandbox.Spawn(cmd.Context(), command)
	if err != nil {
		return commandFailure(err)
	}
	return cli.Print(cmd, map[string]int{"pid": pid}, func(w io.Writer) { fmt.Fprintln(w, pid) })
}

// follow gives run this process's outputs, and returns the status as a *cli.ExitError.
func (s *streamFlags) follow(cmd *cobra.Command, run func(host.Attachment) (host.Exit, error)) error {
	outputs := host.Attachment{Stdout: cmd.OutOrStdout(), Stderr: cmd.ErrOrStderr(), MaxOutput: s.maxOutput}
	var stdout, stderr strings.Builder
	if cli.JSON(cmd) {
		outputs = host.Attachment{Stdout: &stdout, Stderr: &stderr, MaxOutput: cmp.Or(s.maxOutput, 16*units.MiB)}
	}
	exit, err := run(outputs)
	switch {
	case errors.Is(err, host.ErrOutputLimit) && cli.JSON(cmd):
		result := map[string]string{"error": err.Error(), "stdout": stdout.String(), "stderr": stderr.String()}
		return sandboxFailure(errors.Join(err, cli.Print(cmd, result, nil)))
	case err != nil:
		return commandFailure(err)
	case cli.JSON(cmd):
		result := struct {
			host.Exit
			Stdout string `json:"stdout"`
			Stderr string `json:"stderr"`
		}{exit, stdout.String(), stderr.String()}
		if err := cli.Print(cmd, result, nil); err != nil {
			return sandboxFailure(err)
		}
	case exit.TimedOut:
		fmt.Fprintln(cmd.ErrOrStderr(), "sbxpull: the command timed out, and was killed")
	case exit.OOMKilled != "":
		fmt.Fprintf(cmd.ErrOrStderr(), "sbxpull: the guest ran out of memory, and killed %s: raise `memory` in the recipe\n", cell(exit.OOMKilled))
	case exit.OutOfMemory:
		fmt.Fprintln(cmd.ErrOrStderr(), "sbxpull: the guest ran out of memory: raise `memory` in the recipe")
	case exit.DiskFull:
		fmt.Fprintln(cmd.ErrOrStderr(), "sbxpull: the guest's disk is full: raise `disk` in the recipe")
	}
	if exit.TimedOut {
		exit.Code = exitTimedOut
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

// commandFailure gives a program that cannot run the status that a shell would.
func commandFailure(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return &cli.ExitError{Code: exitNotFound, Err: err}
	case errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOEXEC):
		return &cli.ExitError{Code: exitCannotRun, Err: err}
	}
	return sandboxFailure(err)
}

// sandboxFailure keeps our failures apart from the command's own statuses.
func sandboxFailure(err error) error {
	_, fromGuest := errors.AsType[*wire.Failure](err)
	if _, coded := errors.AsType[*cli.ExitError](err); err == nil || coded || errors.Is(err, host.ErrNoRoom) || errors.Is(err, host.ErrInvalidOption) && !fromGuest {
		return err
	}
	return &cli.ExitError{Code: cli.ExitSandbox, Err: err}
}
