// Package httpapi holds the messages of the daemon's HTTP API, for its server and
// its client. openapi.yaml, beside the server, describes them.
package httpapi

import (
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Tunnel is the protocol to which a request for a guest's port upgrades.
const Tunnel = "tcp"

// Duration is written as text, such as "90s".
type Duration time.Duration

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(time.Duration(d).String()), nil }

// UnmarshalJSON refuses a number, whose unit would be a guess.
func (d *Duration) UnmarshalJSON(data []byte) error {
	text := "0"
	if json.Unmarshal(data, &text) != nil {
		return errors.New(`a duration is text with a unit, like "90s"`)
	}
	parsed, err := units.ParseDuration(text)
	*d = Duration(parsed)
	return err
}

// Env is a list of KEY=VALUE. It is also read from an object.
type Env []string

// UnmarshalJSON implements json.Unmarshaler.
func (e *Env) UnmarshalJSON(data []byte) error {
	var object map[string]string
	if json.Unmarshal(data, (*[]string)(e)) == nil {
		return nil
	} else if json.Unmarshal(data, &object) != nil {
		return errors.New(`env is an object of texts, like {"KEY": "value"}, or a list, like ["KEY=value"]`)
	}
	for _, key := range slices.Sorted(maps.Keys(object)) {
		if strings.Contains(key, "=") {
			return errors.New("a key of env holds =")
		}
		*e = append(*e, key+"="+object[key])
	}
	return nil
}

// Claim asks for a sandbox.
type Claim struct {
	Template string `json:"template"`
	// WarmDigest takes only a waiting sandbox of this digest.
	WarmDigest string `json:"warmDigest,omitempty"`
	Options
}

// Options are a sandbox's, in a claim, a fork or a resume.
type Options struct {
	sandbox.StartOptions
	// These stand in for StartOptions' own, in forms that people can write.
	Env     Env         `json:"env,omitempty"`
	TTL     Duration    `json:"ttl,omitempty"`
	Secrets []Secret    `json:"secrets,omitempty"`
	Inject  []Injection `json:"inject,omitzero"`
	// An empty list of these is sent, since it takes away what a fork or a resume would keep.
	Allow []string       `json:"allow,omitzero"`
	Ports []sandbox.Port `json:"ports,omitzero"`
}

// Secret is a host.Secret whose value is text unless it says otherwise.
type Secret struct {
	sandbox.Secret
	Value  *string  `json:"value,omitempty"`
	Base64 []byte   `json:"base64,omitzero"`
	TTL    Duration `json:"ttl,omitempty"`
}

// NewOptions is the inverse of Decode.
func NewOptions(opts sandbox.StartOptions) Options {
	c := Options{StartOptions: opts, Allow: opts.Allow, Ports: opts.Ports, Env: opts.Env, TTL: Duration(opts.TTL), Inject: newInjections(opts.Inject)}
	for _, s := range opts.Secrets {
		c.Secrets = append(c.Secrets, Secret{Secret: s, Base64: s.Value, TTL: Duration(s.TTL)})
	}
	return c
}

// Decode returns what is asked of the sandbox.
func (c Options) Decode() (sandbox.StartOptions, error) {
	opts := c.StartOptions
	opts.Inject, opts.Allow, opts.Ports = decodeInjections(c.Inject), c.Allow, c.Ports
	opts.Env, opts.TTL, opts.Secrets = c.Env, time.Duration(c.TTL), nil
	for _, s := range c.Secrets {
		s.Secret.Value, s.Secret.TTL = s.Base64, time.Duration(s.TTL)
		if s.Value != nil {
			if s.Base64 != nil {
				return opts, errors.New("a secret has both value and base64: keep one")
			}
			s.Secret.Value = []byte(*s.Value)
		}
		opts.Secrets = append(opts.Secrets, s.Secret)
	}
	return opts, nil
}

// Fork asks for clones of a sandbox. The default is one.
type Fork struct {
	Count *int `json:"count,omitempty"`
	Options
}

// Resume asks for a paused sandbox that is in a store.
type Resume struct {
	Ref string `json:"ref"`
	Options
}

// Update is a sandbox.Update whose time-to-live people can write.
type Update struct {
	sandbox.Update
	TTL    *Duration   `json:"ttl,omitempty"`
	Inject []Injection `json:"inject,omitzero"`
}

// NewUpdate is the inverse of Decode.
func NewUpdate(u sandbox.Update) Update {
	return Update{Update: u, TTL: (*Duration)(u.TTL), Inject: newInjections(u.Inject)}
}

// Decode returns the change that is asked for.
func (u Update) Decode() sandbox.Update {
	u.Update.TTL, u.Update.Inject = (*time.Duration)(u.TTL), decodeInjections(u.Inject)
	return u.Update
}

// TTL sets a sandbox's time-to-live.
type TTL struct {
	TTL *Duration `json:"ttl"`
}

// Command is the first value of an exec's request. Inputs may follow it.
type Command struct {
	Argv            []string    `json:"argv"`
	Env             Env         `json:"env,omitempty"`
	User            string      `json:"user,omitempty"`
	Workdir         string      `json:"workdir,omitempty"`
	Stdin           bool        `json:"stdin,omitempty"`
	Terminal        *WindowSize `json:"terminal,omitempty"`
	MaxOutput       int64       `json:"maxOutput,omitempty"`
	Timeout         Duration    `json:"timeout,omitempty"`
	Tag             string      `json:"tag,omitempty"`
	ExistingWorkdir bool        `json:"existingWorkdir,omitempty"`
	Detach          bool        `json:"detach,omitempty"`
	OpenStdin       bool        `json:"openStdin,omitempty"`
	// PID asks for a first event with the pid, which a detached command always has.
	PID bool `json:"pid,omitempty"`
}

// WindowSize is a terminal's size in characters.
type WindowSize struct {
	Rows int `json:"rows"`
	Cols int `json:"cols"`
}

// Input is something that a client does to a running command.
type Input struct {
	Data   []byte      `json:"data,omitempty"`
	EOF    bool        `json:"eof,omitempty"`
	Signal uint8       `json:"signal,omitempty"`
	Resize *WindowSize `json:"resize,omitempty"`
}

// Event is one line of an exec's response. The last has Exit or Error; one with
// nothing in it only shows that the connection is alive.
type Event struct {
	PID    int           `json:"pid,omitempty"`
	Stdout []byte        `json:"stdout,omitempty"`
	Stderr []byte        `json:"stderr,omitempty"`
	Exit   *sandbox.Exit `json:"exit,omitempty"`
	Error  *Error        `json:"error,omitempty"`
}
