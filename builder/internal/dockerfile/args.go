package dockerfile

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
)

// The build arguments that act with no ARG.
const (
	argDisableOnbuild = "BUILDKIT_DISABLE_ONBUILD"
	argCacheNamespace = "BUILDKIT_CACHE_MOUNT_NS"
	argEpoch          = "SOURCE_DATE_EPOCH"
	argHostname       = "BUILDKIT_SANDBOX_HOSTNAME"
)

var builtInArgs = []string{argDisableOnbuild, argCacheNamespace, argEpoch, argHostname}

func (p *planner) builtInArg(name string) string {
	value, given := p.opts.BuildArgs[name]
	if !given {
		value, _ = p.global.variables.Get(name)
	}
	return value
}

// readBuiltInArgs takes those that hold for the whole build.
func (p *planner) readBuiltInArgs() error {
	if name := p.opts.BuildArgs[argHostname]; name != "" {
		p.warn(p.at(nil), "%s is not supported, so steps do not get the host name %q: call hostname in those that need it", argHostname, name)
	}
	switch value := p.builtInArg(argEpoch); value {
	case "":
	case "context": // Docker finds no time in a directory either
		p.global.variables = p.global.variables.with(argEpoch, "")
		p.opts.BuildArgs = maps.Clone(p.opts.BuildArgs)
		delete(p.opts.BuildArgs, argEpoch)
	default:
		seconds, err := strconv.ParseUint(value, 10, 32)
		if err != nil {
			return invalidf("%s is %.40q: write seconds since 1970, as git log -1 --format=%%ct prints them", argEpoch, value)
		}
		p.epoch = time.Unix(int64(seconds), 0)
	}
	return nil
}

// declare gives s the arguments of an ARG. Each takes its value from the command
// line, else its default, else the ARG of that name before any FROM.
func (p *planner) declare(s *stage, command *instructions.ArgCommand) (err error) {
	for _, arg := range command.Args {
		p.declared[arg.Key] = true
		value, set := p.opts.BuildArgs[arg.Key]
		if !set && arg.Value != nil {
			if value, err = p.expander(s)(*arg.Value); err != nil {
				return err
			}
			set = true
		}
		if !set {
			value, set = p.global.variables.Get(arg.Key)
		}
		if err := p.spent.spend(len(s.variables) + len(p.global.variables) + len(value)); err != nil {
			return err
		}
		if set {
			s.variables = s.variables.with(arg.Key, value)
		}
	}
	return nil
}

// isProxyVariable reports whether RUN sees this build argument with no ARG, and
// without its being part of any cache key.
func isProxyVariable(name string) bool {
	return slices.Contains([]string{"http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"}, strings.ToLower(name))
}

// withProxies sets each proxy argument in both cases, since programs differ in which they read.
func (p *planner) withProxies(env variables) variables {
	for _, name := range slices.Sorted(maps.Keys(p.opts.BuildArgs)) {
		if value := p.opts.BuildArgs[name]; isProxyVariable(name) && value != "" {
			env = env.with(strings.ToUpper(name), value).with(strings.ToLower(name), value)
		}
	}
	return env
}
