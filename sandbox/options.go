package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/node/project"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// StartOptions say what a sandbox gets. With the zero value it sees nothing of
// the host and has no network.
type StartOptions struct {
	// Lazy starts before the template is whole on this host, and fetches pages as
	// they are read. The rest follows in the background unless NoFill is set.
	Lazy   bool `json:"lazy,omitempty"`
	NoFill bool `json:"noFill,omitempty"`

	// Env (KEY=VALUE), User and Workdir apply over the template's, to every
	// command. The on_restore hook sees Env too.
	Env     []string `json:"env,omitempty"`
	User    string   `json:"user,omitempty"`
	Workdir string   `json:"workdir,omitempty"`

	Ports []Port `json:"ports,omitempty"`
	// Allow grants egress: HOST, *.SUFFIX or a CIDR, each with an optional :PORT.
	Allow []string `json:"allow,omitempty"`
	// AuditLog is a file for network decisions, in place of the host's own log.
	AuditLog string   `json:"auditLog,omitempty"`
	Secrets  []Secret `json:"secrets,omitempty"`
	// Inject sets headers on requests, with values that the guest never has. For a
	// resume, nil keeps what the sandbox had.
	Inject []Injection `json:"inject,omitzero"`

	// Project is a directory to show at /project, read-only. ProjectWritable puts
	// a throwaway layer over it. The root and the home directory need AllowHome.
	Project         string `json:"project,omitempty"`
	ProjectWritable bool   `json:"projectWritable,omitempty"`
	AllowHome       bool   `json:"allowHome,omitempty"`
	// State names a lasting volume to attach at /state. If it is new, it holds
	// StateSize bytes (default: 16 GiB, sparse).
	State     string `json:"state,omitempty"`
	StateSize int64  `json:"stateSize,omitempty"`

	// TTL, if not zero, stops the sandbox that long after it is ready.
	TTL time.Duration `json:"ttl,omitempty"`
	// OnTTL says what happens then. The default is to stop.
	OnTTL OnTTL `json:"onTTL,omitempty"`
	// Name serves as an id. No two sandboxes of a host, running or paused, share one.
	Name string `json:"name,omitempty"`
	// Labels are for a Filter.
	Labels map[string]string `json:"labels,omitempty"`
	// Ephemeral stops the sandbox when this process ends, however it ends.
	Ephemeral bool `json:"-"`
}

// Bind checks the options, and returns them as they mean the same in another
// process: with absolute paths, and secrets that need nothing of this one.
func (o StartOptions) Bind() (StartOptions, error) {
	if err := o.validate(); err != nil {
		return o, errkind.Invalid(err)
	}
	var err error
	for _, path := range []*string{&o.Project, &o.AuditLog} {
		if *path != "" {
			if *path, err = filepath.Abs(*path); err != nil {
				return o, err
			}
		}
	}
	o.Ports, o.Secrets = slices.Clone(o.Ports), slices.Clone(o.Secrets)
	for i, port := range o.Ports {
		if o.Ports[i], err = port.Bind(); err != nil {
			return o, err
		}
	}
	for i, s := range o.Secrets {
		bound, err := secret.Spec(s).Bind()
		if err != nil {
			return o, errkind.Invalid(err)
		}
		o.Secrets[i] = Secret(bound)
	}
	if o.Inject, err = bindInjections(o.Inject); err != nil {
		return o, errkind.Invalid(err)
	}
	return o, errkind.Invalid(errors.Join(o.checkPaths(), o.checkSize()))
}

func (o StartOptions) validate() error {
	switch {
	case o.NoFill && !o.Lazy:
		return errors.New("only a lazy start can go without filling: add --lazy")
	case o.NoFill && o.OnTTL == OnTTLPause:
		return errors.New("a sandbox that is to pause needs all of its template: remove --no-fill")
	case o.ProjectWritable && o.Project == "":
		return errors.New("there is no project to make writable: add --project DIR")
	case o.StateSize != 0 && o.State == "":
		return errors.New("there is no state volume to give a size: add --state NAME")
	case o.TTL < 0:
		return fmt.Errorf("the time-to-live %v is negative", o.TTL)
	}
	if o.State != "" {
		if err := volume.CheckName(o.State); err != nil {
			return err
		}
	}
	seen := map[string]bool{}
	for _, s := range o.Secrets {
		if err := secret.Spec(s).Validate(); err != nil {
			return err
		}
		if seen[s.ID] {
			return fmt.Errorf("two secrets have the id %q: rename one", s.ID)
		}
		seen[s.ID] = true
	}
	return errors.Join(o.OnTTL.check(), checkName(o.Name), checkLabels(o.Labels), guest.CheckEnv(o.Env), policy.Policy{Allow: o.Allow}.Validate())
}

// checkPaths finds early what would otherwise cost a restore, or a warm sandbox.
func (o StartOptions) checkPaths() error {
	if o.AuditLog != "" && o.AuditLog != os.DevNull {
		info, err := os.Stat(o.AuditLog)
		ours := slices.ContainsFunc([]string{"/dev/std", "/dev/fd/", "/proc/"}, func(s string) bool { return strings.HasPrefix(o.AuditLog, s) })
		if ours || err == nil && !info.Mode().IsRegular() {
			return fmt.Errorf("the audit log %s is written by another process: name a regular file", o.AuditLog)
		}
	}
	if o.Project != "" {
		return project.Check(o.Project, o.AllowHome)
	}
	return nil
}

// maxOptions leaves room, in one message to a supervisor, for base64 and a template's config.
const maxOptions = 768 << 10

func (o StartOptions) checkSize() error {
	size := 0
	for _, pair := range o.Env {
		size += len(pair)
	}
	for _, s := range o.Secrets {
		size += len(s.Value)
	}
	for _, i := range o.Inject {
		size += len(i.Prefix) + len(i.From.Value)
	}
	if size > maxOptions {
		return fmt.Errorf("the variables and secrets come to %s, over the limit of %s: copy large files in after the start",
			units.FormatSize(int64(size)), units.FormatSize(maxOptions))
	}
	return nil
}

// OnTTL is what happens when a sandbox's time-to-live runs out.
type OnTTL string

// The choices.
const (
	OnTTLStop  OnTTL = "stop"
	OnTTLPause OnTTL = "pause"
)

func (o OnTTL) check() error {
	if o != "" && o != OnTTLStop && o != OnTTLPause {
		return fmt.Errorf("a time-to-live cannot end in %.40q: write stop or pause", string(o))
	}
	return nil
}
