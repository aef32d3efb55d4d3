package sandbox

import (
	"fmt"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
)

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
	// Where Bind reads a value, they keep its file or its variable's name, for a resume.
	Dir     string   `json:"dir,omitempty"`
	Environ []string `json:"environ,omitempty"`
}

// ParseSecret reads id=ID with one of src=FILE, env=NAME and cmd=PROGRAM, and
// optionally ttl=DURATION, all separated by commas.
func ParseSecret(s string) (Secret, error) {
	spec, err := secret.Parse(s)
	return Secret(spec), errkind.Invalid(err)
}

// Format keeps the value out of logs.
func (s Secret) Format(f fmt.State, verb rune) { secret.Spec(s).Format(f, verb) }
