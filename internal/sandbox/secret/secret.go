// Package secret reads credentials on the host and keeps them fresh in a
// sandbox. No error or log line of this package holds a secret's value.
package secret

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// Limits of one secret.
const (
	MaxSize     = 512 << 10
	MinTTL      = time.Second
	maxIDLength = 128
)

const usage = "write id=ID and one of src=FILE, env=NAME or cmd=PROGRAM"

// Spec says where a secret's value comes from. Exactly one of File, Env,
// Command and Value is set. Once bound, its JSON is as secret as the value:
// send it through a pipe or a socket, never to a file or an argument list.
type Spec struct {
	ID      string `json:"id"`
	File    string `json:"file,omitempty"`
	Env     string `json:"env,omitempty"`
	Command string `json:"command,omitempty"`
	Value   []byte `json:"value,omitzero"`
	// TTL is how long a value is good for. Zero means for ever.
	TTL time.Duration `json:"ttl,omitempty"`
	// Dir and Environ are where Command runs. Bind sets them, and uses them to
	// remember the file or the variable of a value that it reads.
	Dir     string   `json:"dir,omitempty"`
	Environ []string `json:"environ,omitempty"`
}

// Format prints only the ID, whatever the verb, so that a Spec is safe to log.
func (s Spec) Format(f fmt.State, _ rune) { fmt.Fprintf(f, "secret %s", s.ID) }

// Parse reads the value of a --secret flag. As in Docker, a field that holds a
// comma goes in double quotes, and an id alone names a variable or a file.
func Parse(flag string) (Spec, error) {
	fields, err := ParseFields(flag, "secret", usage, "id", "type")
	if err != nil {
		return Spec{}, err
	}
	s := Spec{ID: fields["id"], File: fields["src"], Env: fields["env"], Command: fields["cmd"]}
	if ttl, ok := fields["ttl"]; ok {
		if s.TTL, err = units.ParseDuration(ttl); err != nil {
			return Spec{}, fmt.Errorf("secret ttl: %w", err)
		}
	}
	kind := strings.ToLower(fields["type"])
	if kind != "" && kind != "env" && kind != "file" {
		return Spec{}, errors.New("a secret's type is file or env")
	}
	if s.Sources() == 0 {
		if _, set := os.LookupEnv(s.ID); set && kind == "" {
			kind = "env"
		}
		s.File = s.ID
	}
	if kind == "env" && s.Env == "" {
		s.Env, s.File = s.File, ""
	}
	return s, s.Validate()
}

// ParseFields reads a flag that has the keys of a source, and its own. It never
// quotes the flag back: a mistaken one may hold the value.
func ParseFields(flag, what, usage string, own ...string) (map[string]string, error) {
	reader := csv.NewReader(strings.NewReader(flag))
	reader.LazyQuotes, reader.TrimLeadingSpace = true, true
	records, err := reader.ReadAll()
	if err != nil || len(records) != 1 {
		return nil, fmt.Errorf("the %s must be one line: %s", what, usage)
	}
	fields := map[string]string{}
	for i, field := range records[0] {
		key, value, _ := strings.Cut(field, "=")
		if key = strings.ToLower(strings.TrimSpace(key)); key == "source" {
			key = "src"
		}
		if !slices.Contains(append(own, "src", "env", "cmd", "ttl"), key) {
			return nil, fmt.Errorf("field %d of the %s is not known: %s, and put a field that holds a comma in double quotes", i+1, what, usage)
		}
		if _, twice := fields[key]; twice {
			return nil, fmt.Errorf("the %s has %s= twice: repeat the flag for each %[1]s", what, key)
		}
		if key == "prefix" { // its spaces count
			fields[key] = value
		} else if fields[key] = strings.TrimSpace(value); fields[key] == "" {
			return nil, fmt.Errorf("the %s's %s= is empty", what, key)
		}
	}
	return fields, nil
}

// Validate checks a Spec that did not come from Parse.
func (s Spec) Validate() error {
	switch {
	case s.ID == "":
		return errors.New("the secret has no id: " + usage)
	case !validID(s.ID):
		return fmt.Errorf("secret id %q is not a file name: use up to %d letters, digits, '.', '_' and '-'", s.ID, maxIDLength)
	case s.Sources() != 1:
		return fmt.Errorf("secret %s needs exactly one source: %s", s.ID, usage)
	case s.TTL != 0 && s.TTL < MinTTL:
		return fmt.Errorf("secret %s: ttl %s is too short: the least is %s", s.ID, s.TTL, MinTTL)
	case len(s.Value) > MaxSize:
		return fmt.Errorf("secret %s: %w", s.ID, errTooLarge)
	}
	return nil
}

func validID(id string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	return len(id) <= maxIDLength && id != "." && id != ".." && strings.Trim(id, allowed) == ""
}

// IDFrom makes an id, for messages, of text that is not empty.
func IDFrom(text string) string {
	return strings.Map(func(r rune) rune {
		if r == '.' || validID(string(r)) {
			return r
		}
		return '_'
	}, text[:min(len(text), maxIDLength)])
}

// Sources counts the sources that are set.
func (s Spec) Sources() (n int) {
	for _, set := range []bool{s.File != "", s.Env != "", s.Command != "", s.Value != nil} {
		if set {
			n++
		}
	}
	return n
}

// Bind returns a Spec that means the same in another process. It takes what
// only this one has: its variables, its working directory, its open files.
// Binding twice changes nothing.
func (s Spec) Bind() (Spec, error) {
	err := s.Validate()
	if err != nil {
		return Spec{}, err
	}
	switch {
	case s.Command != "":
		if s.Environ == nil {
			s.Environ = os.Environ()
		}
		s.Dir, err = filepath.Abs(s.Dir)
	case s.File != "" && s.TTL != 0 && rereadable(s.File):
		s.File, err = filepath.Abs(expandHome(s.File))
	default:
		if s.Value, err = s.read(); s.Env != "" {
			s.Environ = []string{s.Env}
		} else if err == nil && s.File != "" && rereadable(s.File) {
			s.Dir, err = filepath.Abs(expandHome(s.File))
		}
		s.File, s.Env = "", ""
	}
	if err != nil {
		return Spec{}, fmt.Errorf("secret %s: %w", s.ID, err)
	}
	return s, nil
}

// Unbind returns what a paused sandbox keeps of a bound secret: where to fetch it
// anew. Only a value that has no such source is kept itself, unless it expires.
func (s Spec) Unbind() (kept Spec, ok bool) {
	kept = Spec{ID: s.ID, TTL: s.TTL}
	switch {
	case s.Command != "":
		kept.Command, kept.Dir = s.Command, s.Dir
	case s.File != "" || s.Dir != "":
		kept.File = cmp.Or(s.File, s.Dir)
	case len(s.Environ) == 1:
		kept.Env = s.Environ[0]
	default:
		kept.Value = s.Value
		return kept, s.TTL == 0
	}
	return kept, true
}

// rereadable is false for pipes and for names of this process's descriptors.
func rereadable(path string) bool {
	info, err := os.Stat(expandHome(path))
	return err == nil && info.Mode().IsRegular() &&
		path != "/dev/stdin" && !strings.HasPrefix(path, "/dev/fd/") && !strings.HasPrefix(path, "/proc/self/")
}

// expandHome does what shells do not do in the middle of "id=x,src=~/token".
func expandHome(path string) string {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		if home, err := os.UserHomeDir(); err == nil {
			return filepath.Join(home, rest)
		}
	}
	return path
}
