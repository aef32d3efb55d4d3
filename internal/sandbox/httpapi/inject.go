package httpapi

import (
	"time"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/sandbox"
)

// Injection is a sandbox.Injection with its source beside it, and a value that is text.
type Injection struct {
	Host    string   `json:"host"`
	Header  string   `json:"header"`
	Prefix  string   `json:"prefix,omitempty"`
	Value   string   `json:"value,omitempty"`
	File    string   `json:"file,omitempty"`
	Env     string   `json:"env,omitempty"`
	Command string   `json:"command,omitempty"`
	Dir     string   `json:"dir,omitempty"`
	Environ []string `json:"environ,omitempty"`
	TTL     Duration `json:"ttl,omitempty"`
}

func newInjections(all []sandbox.Injection) []Injection {
	return convert(all, func(i sandbox.Injection) Injection {
		s := i.From
		return Injection{i.Host, i.Header, i.Prefix, string(textfile.Normalize(s.Value)), s.File, s.Env, s.Command, s.Dir, s.Environ, Duration(s.TTL)}
	})
}

func decodeInjections(all []Injection) []sandbox.Injection {
	return convert(all, func(i Injection) sandbox.Injection {
		from := sandbox.Secret{File: i.File, Env: i.Env, Command: i.Command, Dir: i.Dir, Environ: i.Environ, TTL: time.Duration(i.TTL)}
		if i.Value != "" {
			from.Value = []byte(i.Value)
		}
		return sandbox.Injection{Host: i.Host, Header: i.Header, Prefix: i.Prefix, From: from}
	})
}

// convert keeps nil and empty apart.
func convert[From, To any](all []From, one func(From) To) []To {
	if all == nil {
		return nil
	}
	converted := make([]To, len(all))
	for i, item := range all {
		converted[i] = one(item)
	}
	return converted
}
