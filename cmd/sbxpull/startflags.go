package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/sbxkit/sbxkit/sandbox"

	"github.com/spf13/cobra"

	"github.com/sbxkit/sbxkit/host"
	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/envfile"
)

// processFlags choose a command's environment, user and directory.
type processFlags struct {
	env, envFiles []string
	user, workdir string
}

func (p *processFlags) add(cmd *cobra.Command) {
	f := cmd.Flags()
	f.StringArrayVarP(&p.env, "env", "e", nil, "set `KEY=VALUE`, or pass on this process's KEY (repeatable)")
	f.StringArrayVar(&p.envFiles, "env-file", nil, "read variables from `FILE` (repeatable)")
	f.StringVarP(&p.user, "user", "u", "", "run as `USER[:GROUP]`")
	f.StringVarP(&p.workdir, "workdir", "w", "", "run in `DIR`")
}

func (p *processFlags) environment() ([]string, error) {
	var env []string
	for _, file := range p.envFiles {
		pairs, err := envfile.Read(file)
		if err != nil {
			return nil, cli.Usagef("%w", err)
		}
		env = append(env, pairs...)
	}
	return append(env, envfile.Complete(p.env)...), nil
}

// startFlags are what run and start share.
type startFlags struct {
	processFlags
	opts                   host.StartOptions
	ports, secrets, labels []string
	inject                 []string
	noDaemon               bool
}

func (s *startFlags) add(cmd *cobra.Command) {
	s.addGrants(cmd)
	cmd.Flags().BoolVar(&s.noDaemon, "no-daemon", false, "restore directly, even if the node daemon is running")
}

// addGrants is for commands that never take a sandbox from a pool.
func (s *startFlags) addGrants(cmd *cobra.Command) {
	addHostFlags(cmd)
	s.processFlags.add(cmd)
	f := cmd.Flags()
	f.BoolVar(&s.opts.Lazy, "lazy", false, "start before the template is whole, and fetch pages as they are read")
	f.BoolVar(&s.opts.NoFill, "no-fill", false, "with --lazy, download only what is read")
	f.StringArrayVarP(&s.ports, "publish", "p", nil, "forward `[HOST:]PORT:PORT` to the guest; port 0 takes a free one (repeatable)")
	f.StringArrayVar(&s.opts.Allow, "allow", nil, "let the guest reach `HOST[:PORT]`, *.SUFFIX[:PORT] or a CIDR (repeatable)")
	f.StringVar(&s.opts.AuditLog, "audit-log", "", "write network decisions to `FILE`, not to the host's log")
	f.StringArrayVar(&s.secrets, "secret", nil, "put `id=ID,src=FILE`|env=NAME|cmd=PROGRAM[,ttl=D] at /run/secrets/ID (repeatable)")
	f.StringArrayVar(&s.inject, "inject", nil, "set a header that the guest never sees: "+injectSyntax)
	f.StringVar(&s.opts.Project, "project", "", "show `DIR` at /project, read-only")
	f.BoolVar(&s.opts.ProjectWritable, "project-rw", false, "put a throwaway writable layer over the project")
	f.BoolVar(&s.opts.AllowHome, "allow-home", false, "let the project be / or the home directory")
	f.StringVar(&s.opts.State, "state", "", "attach the lasting volume `NAME` at /state")
	f.Var(cli.Size(&s.opts.StateSize), "state-size", "the size of a new state volume (default 16GiB, sparse)")
	f.Var(cli.Duration(&s.opts.TTL), "ttl", "stop the sandbox after this long")
	f.StringVar((*string)(&s.opts.OnTTL), "on-ttl", "", "what to do then: `stop` or pause")
	f.StringVar(&s.opts.Name, "name", "", "a `NAME` that serves as the id")
	f.StringArrayVar(&s.labels, "label", nil, "label the sandbox `KEY=VALUE`, for ps --filter (repeatable)")
}

func (s *startFlags) options() (host.StartOptions, error) {
	opts := s.opts
	opts.User, opts.Workdir = s.user, s.workdir
	var err error
	if opts.Env, err = s.environment(); err != nil {
		return opts, err
	}
	opts.OnTTL, opts.Labels = sandbox.OnTTL(strings.ToLower(string(opts.OnTTL))), map[string]string{}
	for _, text := range s.labels {
		key, value, _ := strings.Cut(text, "=")
		opts.Labels[key] = value
	}
	for _, text := range s.ports {
		port, e := host.ParsePort(text)
		opts.Ports, err = append(opts.Ports, port), errors.Join(err, e)
	}
	for _, text := range s.secrets {
		secret, e := host.ParseSecret(text)
		opts.Secrets, err = append(opts.Secrets, secret), errors.Join(err, e)
	}
	if err == nil {
		opts.Inject, err = parseInjections(s.inject)
	}
	if err != nil {
		return opts, err
	}
	return opts.Bind() // once, since a secret may come from a pipe
}

const injectSyntax = "`host=HOST[:PORT],header=NAME`[,prefix=TEXT],env=NAME|src=FILE|cmd=PROGRAM[,ttl=D] (repeatable)"

func parseInjections(flags []string) (all []host.Injection, _ error) {
	for _, text := range flags {
		injection, err := sandbox.ParseInjection(text)
		if err != nil {
			return nil, err
		}
		all = append(all, injection)
	}
	return all, nil
}

// start returns a ready sandbox: from the daemon's pool if there is one, else restored here.
func (s *startFlags) start(cmd *cobra.Command, ref string, ephemeral bool) (*host.Sandbox, error) {
	opts, err := s.options()
	if err != nil {
		return nil, err
	}
	opts.Ephemeral = ephemeral
	h, err := openHost(cmd)
	if err != nil {
		return nil, err
	}
	var sandbox *host.Sandbox
	id, claimed := "", false
	if !s.noDaemon {
		if id, claimed, err = claimFromDaemon(cmd, h, ref, opts); err != nil {
			return nil, err
		}
	}
	if claimed {
		if sandbox, err = h.Sandbox(id); err == nil && ephemeral {
			if err = sandbox.Tether(cmd.Context()); err != nil {
				err = errors.Join(err, sandbox.Stop(context.WithoutCancel(cmd.Context())))
			}
		}
	} else {
		sandbox, err = h.Start(cmd.Context(), ref, opts)
	}
	if err != nil {
		return nil, err
	}
	reportPorts(cmd, sandbox.Info().Ports)
	return sandbox, nil
}

func reportPorts(cmd *cobra.Command, ports []host.Port) {
	for _, port := range ports {
		fmt.Fprintf(cmd.ErrOrStderr(), "%s leads to port %d\n", port.Address, port.Guest)
	}
}
