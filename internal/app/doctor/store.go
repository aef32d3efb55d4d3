package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/registry"
)

// Store tries what a pull, a push and a prune need of a store.
func Store(ctx context.Context, store registry.Store) Report {
	findings := registry.Diagnose(ctx, store)
	var r Report
	var able, unable []string
	for _, command := range []string{"pull", "push", "prune"} {
		tried, works := false, true
		for _, f := range findings {
			if f.Command == command {
				r.Checks = append(r.Checks, storeCheck(f))
				tried, works = true, works && (f.Err == nil || f.Optional)
			}
		}
		if tried && works {
			able = append(able, command)
		} else {
			unable = append(unable, command)
		}
	}
	verdicts := []string{verdict("works", able), verdict("fails or could not be tried", unable)}
	r.Summary = fmt.Sprintf("In %s, %s.", store.Ref().Repository(), strings.Join(slices.DeleteFunc(verdicts, func(s string) bool { return s == "" }), "; "))
	return r
}

func verdict(outcome string, commands []string) string {
	if len(commands) == 0 {
		return ""
	}
	return "this " + outcome + ": " + strings.Join(commands, ", ")
}

func storeCheck(f registry.Finding) Check {
	check := Check{Name: f.Command + ": " + f.Need, Status: Failure, Fix: f.Fix}
	if f.Err == nil {
		check.Status = OK
		return check
	}
	if check.Detail = f.Err.Error(); f.Optional || errors.Is(f.Err, registry.ErrUntried) {
		check.Status = Warning
	}
	return check
}
