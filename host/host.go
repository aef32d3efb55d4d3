// Package host pulls templates and restores sandboxes from them. It is the API
// for schedulers, and what sbxpull is made of.
package host

import (
	"fmt"
	"log/slog"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// Options add to the host's configuration file. All are optional.
type Options struct {
	// Home holds all state. The default is $SBX_HOME, else the XDG directories.
	Home string
	// Keys are paths of public keys. If there are any, here or in the
	// configuration, a template that none of them signed is refused with
	// sign.ErrUntrusted, cached or not.
	Keys []string
	// AllowEmulated takes an emulated template on a host that can run Firecracker.
	AllowEmulated bool
	// AllowOtherHost takes a template from another CPU model or host kernel.
	AllowOtherHost bool
	// Limits that are not zero replace the configuration's, for the starts of this
	// Host. They count the sandboxes of every process that shares Home.
	Limits Limits

	// Supervisor is the path of a program that links this release of this package,
	// such as sbxpull, to run as each sandbox's supervisor. The default is this
	// program, some of whose init functions then run in every supervisor, with
	// few of its environment's variables.
	Supervisor string
	// DeferConfig lets Open succeed with a broken configuration or key. Only what
	// starts a sandbox or needs a template then fails, so running sandboxes can still be reached.
	DeferConfig bool

	// Logf is told of retries, waits and evictions.
	Logf func(format string, args ...any)
	// Progress is called when a download begins, with what is being downloaded.
	Progress func(what string) Progress
}

// Progress follows one download.
type Progress interface {
	// Update gives the bytes so far. Calls do not overlap.
	Update(done, total int64)
	// Finish is called last, however the download ended.
	Finish()
}

// Host is this machine's templates and sandboxes. It is safe for concurrent
// use, also beside other processes, and needs no closing.
type Host struct {
	dirs   home.Dirs
	config config.Config
	cache  *cache.Cache
	keys   sign.Keys
	// broken is what was wrong with the configuration or the keys.
	broken, brokenConfig error
	limits               Limits
	supervisor           string
	overrides            platform.Overrides
	log                  *slog.Logger
	progress             func(what string) Progress
}

// Open reads the host's configuration and keys.
func Open(opts Options) (*Host, error) {
	h := &Host{log: logging.New(opts.Logf), progress: opts.Progress}
	err := opts.Limits.Validate()
	if err != nil {
		return nil, err
	}
	if h.dirs, err = home.Find(opts.Home); err != nil {
		return nil, err
	}
	h.config, h.brokenConfig = config.Load(h.dirs)
	h.limits = overLimits(Limits(h.config.Limits), opts.Limits)
	if h.broken = h.brokenConfig; h.broken == nil {
		h.keys, h.broken = sign.LoadKeys(slices.Concat(h.config.Keys, opts.Keys)...)
	}
	if h.broken != nil && !opts.DeferConfig {
		return nil, h.broken
	}
	if opts.Supervisor != "" {
		if h.supervisor, err = exec.LookPath(opts.Supervisor); err == nil {
			h.supervisor, err = filepath.Abs(h.supervisor)
		}
		if err != nil {
			return nil, fmt.Errorf("finding the supervisor: %w", err)
		}
	}
	h.overrides = platform.Overrides{
		AllowEmulated:  opts.AllowEmulated || h.config.AllowEmulated,
		AllowOtherHost: opts.AllowOtherHost || h.config.AllowOtherHost,
		Jail:           h.config.Jail,
	}
	h.cache = cache.Open(h.dirs, h.config)
	return h, nil
}
