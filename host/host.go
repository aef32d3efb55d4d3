// Package host pulls templates and restores sandboxes from them. It is the API
// for schedulers, and what sbxpull is made of.
package host

import (
	"log/slog"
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
	dirs      home.Dirs
	config    config.Config
	cache     *cache.Cache
	keys      sign.Keys
	overrides platform.Overrides
	log       *slog.Logger
	progress  func(what string) Progress
}

// Open reads the host's configuration and keys.
func Open(opts Options) (*Host, error) {
	h := &Host{log: logging.New(opts.Logf), progress: opts.Progress}
	var err error
	if h.dirs, err = home.Find(opts.Home); err != nil {
		return nil, err
	}
	if h.config, err = config.Load(h.dirs); err != nil {
		return nil, err
	}
	if h.keys, err = sign.LoadKeys(slices.Concat(h.config.Keys, opts.Keys)...); err != nil {
		return nil, err
	}
	h.overrides = platform.Overrides{
		AllowEmulated:  opts.AllowEmulated || h.config.AllowEmulated,
		AllowOtherHost: opts.AllowOtherHost || h.config.AllowOtherHost,
		Jail:           h.config.Jail,
	}
	h.cache = cache.Open(h.dirs, h.config)
	return h, nil
}
