package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/report"
)

// stepSummary names the file that GitHub Actions shows under a job.
const stepSummary = "GITHUB_STEP_SUMMARY"

var errTimeout = errors.New("--timeout ran out")

// runFlags are what build and verify share: gates, a deadline and reports.
type runFlags struct {
	limits  builder.Limits
	clones  int
	timeout time.Duration
	reports []string
}

func (r *runFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.Var(cli.Size(&r.limits.MaxSize), "max-size", "fail if the stored template is larger")
	f.Var(cli.Duration(&r.limits.MaxRestore), "max-restore", "fail if the median restore takes longer")
	f.IntVar(&r.clones, "clones", 0, "time and verify `N` clones (default: 3, or 1 if no gate or report needs them)")
	f.Var(cli.Duration(&r.timeout), "timeout", "give up after this long, with exit status 75")
	f.StringArrayVar(&r.reports, "report", nil, "write a report to `FILE`, ending in .html, .json or .md, also on failure (repeatable)")
}

// run does the work, writes its reports however it ends, and prints its result.
func (r *runFlags) run(cmd *cobra.Command, text func(io.Writer, *builder.Result), work func(context.Context) (*builder.Result, error)) error {
	for _, path := range r.reports {
		if err := report.Prepare(path); err != nil {
			return cli.Usagef("%w", err)
		}
	}
	ctx := cmd.Context()
	if r.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, r.timeout, fmt.Errorf("%w after %s", errTimeout, r.timeout))
		defer cancel()
	}
	result, err := work(ctx)
	if result == nil {
		return err
	}
	if err == nil || cli.JSON(cmd) {
		err = errors.Join(err, cli.Print(cmd, result, func(w io.Writer) { text(w, result) }))
	}
	for _, path := range r.reports {
		err = errors.Join(err, report.WriteFile(path, result))
	}
	// Nobody asked for this one, so it fails nothing.
	if path := os.Getenv(stepSummary); path != "" {
		if err := report.AppendSummary(path, result); err != nil {
			cli.Logf(cmd)("warning: $%s: %v", stepSummary, err)
		}
	}
	return err
}
