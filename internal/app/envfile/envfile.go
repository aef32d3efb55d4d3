// Package envfile reads environment variables as Docker's --env-file and the
// usual .env files write them.
package envfile

import (
	"fmt"
	"os"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

// Read returns a file's variables as KEY=VALUE. Each line is a comment, KEY=VALUE,
// or a KEY to take from this process. A leading "export" and quotes around the
// whole value are dropped; nothing is expanded.
func Read(path string) ([]string, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, err
	}
	var env []string
	for i, line := range strings.Split(string(text), "\n") {
		if line = strings.TrimSpace(line); line == "" || line[0] == '#' {
			continue
		}
		key, value, hasValue := strings.Cut(strings.TrimPrefix(line, "export "), "=")
		// The line is not quoted, since it may hold a secret.
		if key = strings.TrimSpace(key); key == "" || strings.ContainsAny(key, " \t:\"'\x00") {
			return nil, fmt.Errorf("%s:%d: write KEY=VALUE, on one line and with no space in the key", path, i+1)
		}
		if !hasValue {
			env = append(env, Complete([]string{key})...)
			continue
		}
		value, ok := unquote(strings.TrimSpace(value))
		if !ok {
			return nil, fmt.Errorf("%s:%d: the value of %s opens a quote that its line does not close", path, i+1, key)
		}
		env = append(env, key+"="+value)
	}
	return env, nil
}

func unquote(value string) (string, bool) {
	if value == "" || value[0] != '"' && value[0] != '\'' {
		return value, true
	}
	inner, rest, closed := strings.Cut(value[1:], value[:1])
	if rest = strings.TrimSpace(rest); rest == "" || rest[0] == '#' {
		return inner, closed
	}
	return value, true // the quotes are part of it
}

// Complete gives each bare KEY this process's value, and drops it if there is none.
func Complete(env []string) (pairs []string) {
	for _, entry := range env {
		if strings.Contains(entry, "=") {
			pairs = append(pairs, entry)
		} else if value, ok := os.LookupEnv(entry); ok {
			pairs = append(pairs, entry+"="+value)
		}
	}
	return pairs
}
