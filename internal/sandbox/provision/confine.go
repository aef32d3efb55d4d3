package provision

import (
	"errors"
	"slices"

	"github.com/sbxkit/sbxkit/internal/sandbox/confine"
	"github.com/sbxkit/sbxkit/sandbox"
)

var errNoCommands = errors.New("this sandbox's supervisor may run no program, since it was started with no cmd= that has a ttl: " +
	"give the value by src= or env=, or pause it and resume it with this injection")

// runsCommands reports whether a program must be run after the start.
func (r *Resources) runsCommands() bool {
	renewed := func(s sandbox.Secret) bool { return s.Command != "" && s.TTL > 0 }
	return slices.ContainsFunc(r.options.Secrets, renewed) ||
		slices.ContainsFunc(r.options.Inject, func(i sandbox.Injection) bool { return renewed(i.From) })
}

// confine precedes the guest's first packet. A user's program would inherit the
// filter, under which sudo and many credential helpers fail.
func (r *Resources) confine() {
	if r.runsCommands() {
		return
	}
	if err := confine.Filter(r.Jailed); err != nil {
		r.Log.Warn("the supervisor runs without its seccomp filter", "error", err)
	}
}
