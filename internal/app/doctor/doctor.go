// Package doctor says what a machine can do, and how to get what is missing.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/vmm"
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
	return examine(dirs, false, checkConfig(dirs), checkFUSE("--lazy downloads the whole template first"))
}

// Builder examines a machine that is to build them.
func Builder(ctx context.Context, dirs home.Dirs) (Report, error) {
	return examine(dirs, true, checkAgent(), checkKernel(ctx, dirs), checkFUSE("builds cannot record an exact hot set"))
}

func examine(dirs home.Dirs, builds bool, more ...Check) (Report, error) {
	profile, err := platform.HostProfile(dirs)
	if err != nil {
		return Report{}, err
	}
	settings, _ := config.Load(dirs) // checkConfig reports it
	r := Report{Checks: slices.Concat(checkVMMs(profile), checkKVMHost(profile, settings.Jail, os.DirFS("/")), more, checkStorage(dirs))}
	if !builds {
		r.summarize(profile, "restore templates")
		return r, nil
	}
	if _, err := profile.Choose("auto"); err != nil && len(profile.VMMs) > 0 {
		r.Checks = append(r.Checks, needed("vmm", "", err))
	}
	r.summarize(forBuilds(profile), "build templates")
	return r, nil
}

// forBuilds leaves out the VMMs that may only restore.
func forBuilds(p platform.Profile) platform.Profile {
	p.VMMs = slices.DeleteFunc(slices.Clone(p.VMMs), func(info vmm.Info) bool { return platform.Caution(info) != nil })
	return p
}

func (r *Report) summarize(profile platform.Profile, job string) {
	if len(profile.VMMs) == 0 || r.Err() != nil {
		r.Summary = "This machine cannot " + job + " yet."
		return
	}
	info := profile.VMMs[0]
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
