package host

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/project"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/internal/sandbox/supervisor"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// ErrInvalidOption marks a StartOptions, Port or Command that cannot be right.
var ErrInvalidOption = errkind.ErrInvalid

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
	// Ephemeral stops the sandbox when this process ends, however it ends.
	Ephemeral bool `json:"-"`
}

// Port is a TCP listener on the host that leads to the guest's loopback.
type Port struct {
	// Address is HOST:PORT on the host. The default host is 127.0.0.1; with port
	// 0, or no Address, any free port is taken.
	Address string `json:"address,omitempty"`
	Guest   int    `json:"guest"`
}

// ParsePort reads [HOST:]PORT:PORT, or one PORT that serves for both sides.
func ParsePort(s string) (Port, error) {
	text := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(s)), "/tcp")
	address, guest := text, text
	if i := strings.LastIndexByte(text, ':'); i >= 0 {
		address, guest = text[:i], text[i+1:]
	}
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	n, err := strconv.Atoi(guest)
	if err != nil {
		return Port{}, fmt.Errorf("%w: port %q: write [HOST:]PORT:PORT, like 8080:80; only TCP is forwarded", ErrInvalidOption, s)
	}
	return Port{Address: address, Guest: n}.complete()
}

func (p Port) complete() (Port, error) {
	host, port, err := net.SplitHostPort(cmp.Or(p.Address, ":0"))
	if err == nil {
		_, err = strconv.ParseUint(cmp.Or(port, "0"), 10, 16)
	}
	if err != nil || strings.ContainsFunc(host, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return p, fmt.Errorf("%w: %q is not an address to listen on: write it like 127.0.0.1:8080 or [::1]:8080", ErrInvalidOption, p.Address)
	}
	if p.Guest < 1 || p.Guest > 65535 {
		return p, fmt.Errorf("%w: the guest's port %d is not between 1 and 65535", ErrInvalidOption, p.Guest)
	}
	p.Address = net.JoinHostPort(cmp.Or(host, "127.0.0.1"), cmp.Or(port, "0"))
	return p, nil
}

// Secret appears at /run/secrets/ID, in memory, readable by the template's user.
// Set one of File, Env, Command and Value. It prints as its ID alone, but its
// JSON is as secret as the value.
type Secret struct {
	ID      string `json:"id"`
	File    string `json:"file,omitempty"`
	Env     string `json:"env,omitempty"`
	Command string `json:"command,omitempty"`
	Value   []byte `json:"value,omitzero"`
	// TTL is how long a value is good for. It is fetched again before then, and
	// removed if that fails. Zero means for ever.
	TTL time.Duration `json:"ttl,omitempty"`
	// Dir and Environ are where Command runs. The default is as this process does.
	Dir     string   `json:"dir,omitempty"`
	Environ []string `json:"environ,omitempty"`
}

// ParseSecret reads id=ID with one of src=FILE, env=NAME and cmd=PROGRAM, and
// optionally ttl=DURATION, all separated by commas.
func ParseSecret(s string) (Secret, error) {
	spec, err := secret.Parse(s)
	return Secret(spec), invalid(err)
}

// Format keeps the value out of logs.
func (s Secret) Format(f fmt.State, verb rune) { secret.Spec(s).Format(f, verb) }

func invalid(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrInvalidOption, err)
}

// Bind checks the options, and returns them as they mean the same in another
// process: with absolute paths, and secrets that need nothing of this one.
func (o StartOptions) Bind() (StartOptions, error) {
	if err := o.validate(); err != nil {
		return o, invalid(err)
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
		if o.Ports[i], err = port.complete(); err != nil {
			return o, err
		}
	}
	for i, s := range o.Secrets {
		bound, err := secret.Spec(s).Bind()
		if err != nil {
			return o, invalid(err)
		}
		o.Secrets[i] = Secret(bound)
	}
	return o, invalid(errors.Join(o.checkPaths(), o.checkSize()))
}

func (o StartOptions) validate() error {
	switch {
	case o.NoFill && !o.Lazy:
		return errors.New("only a lazy start can go without filling: add --lazy")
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
	return errors.Join(checkEnv(o.Env), policy.Policy{Allow: o.Allow}.Validate())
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
	if size > maxOptions {
		return fmt.Errorf("the variables and secrets come to %s, over the limit of %s: copy large files in after the start",
			units.FormatSize(int64(size)), units.FormatSize(maxOptions))
	}
	return nil
}

func checkEnv(env []string) error {
	for i, pair := range env {
		// The text is not quoted, since it may be a secret.
		if key, _, ok := strings.Cut(pair, "="); !ok || key == "" || strings.Contains(pair, "\x00") {
			return fmt.Errorf("variable %d of the environment is not KEY=VALUE", i+1)
		}
	}
	return nil
}

func (o StartOptions) forCache() cache.Options { return cache.Options{Lazy: o.Lazy, NoFill: o.NoFill} }

// forSupervisor is for options that are bound.
func (o StartOptions) forSupervisor() supervisor.Options {
	return supervisor.Options{
		Env: o.Env, User: o.User, Workdir: o.Workdir, TTL: o.TTL,
		Network: policy.Policy{Allow: o.Allow}, AuditLog: o.AuditLog,
		Project: o.Project, ProjectWritable: o.ProjectWritable, AllowHome: o.AllowHome,
		State: o.State, StateSize: o.StateSize,
		Ports:   convert(o.Ports, func(p Port) supervisor.Port { return supervisor.Port(p) }),
		Secrets: convert(o.Secrets, func(s Secret) secret.Spec { return secret.Spec(s) }),
	}
}

func convert[From, To any](from []From, each func(From) To) []To {
	to := make([]To, len(from))
	for i, v := range from {
		to[i] = each(v)
	}
	return to
}
