// Package doctor says what a machine can do, and how to get what is missing.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
)

// Status is the outcome of a check.
type Status string

// A warning is something that the tool can work without; a failure is not.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Failure Status = "failure"
)

// Check is one finding.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// Report lists the findings, and sums them up in a sentence.
type Report struct {
	Checks  []Check `json:"checks"`
	Summary string  `json:"summary"`
}

// Host examines a machine that is to restore templates.
func Host(dirs home.Dirs) (Report, error) {
	return examine(dirs, "restore templates", checkConfig(dirs), checkFUSE("--lazy downloads the whole template first"))
}

// Builder examines a machine that is to build them.
func Builder(ctx context.Context, dirs home.Dirs) (Report, error) {
	return examine(dirs, "build templates", checkAgent(), checkKernel(ctx, dirs), checkFUSE("builds cannot record an exact hot set"))
}

func examine(dirs home.Dirs, job string, more ...Check) (Report, error) {
	profile, err := platform.HostProfile(dirs)
	if err != nil {
		return Report{}, err
	}
	r := Report{Checks: append(append(checkVMMs(profile), more...), checkStorage(dirs)...)}
	r.summarize(profile, job)
	return r, nil
}

func (r *Report) summarize(profile platform.Profile, job string) {
	choice, err := profile.Choose("auto")
	if err != nil || r.Err() != nil {
		r.Summary = "This machine cannot " + job + " yet."
		return
	}
	info := choice.Driver.Info()
	r.Summary = fmt.Sprintf("This machine can %s with %s %s", job, info.Name, info.Version)
	if info.Emulated {
		r.Summary += ", in software emulation. That is for development: it is no security boundary"
	}
	r.Summary += "."
}

// Err names the checks that failed, if any did.
func (r Report) Err() error {
	var failed []string
	for _, check := range r.Checks {
		if check.Status == Failure {
			failed = append(failed, check.Name)
		}
	}
	if failed == nil {
		return nil
	}
	return errors.New("failed: " + strings.Join(failed, ", "))
}

// WriteText writes the report with a tab between its columns.
func (r Report) WriteText(w io.Writer) {
	for _, check := range r.Checks {
		fmt.Fprintf(w, "%s\t%s\t%s\n", check.Status, check.Name, strings.ReplaceAll(check.Detail, "\n", "\n\t\t"))
		if check.Fix != "" {
			fmt.Fprintf(w, "\t\tfix: %s\n", check.Fix)
		}
	}
	fmt.Fprintf(w, "\n%s\n", r.Summary)
}
