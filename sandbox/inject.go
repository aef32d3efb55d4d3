package sandbox

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/sandbox/secret"
	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
)

// Injection sets a header on the guest's requests to one server, in place of any
// that the guest sent. The guest never has the value, unless the server echoes it.
// It opens nothing: Allow does. It prints without its value, but its JSON is as secret.
type Injection struct {
	// Host is NAME or *.SUFFIX, with an optional :PORT. The default is 443.
	Host   string `json:"host"`
	Header string `json:"header"`
	// Prefix goes before the value, as it is.
	Prefix string `json:"prefix,omitempty"`
	// From is where the value comes from. It needs no ID. White space around the
	// value is dropped.
	From Secret `json:"from"`
}

const injectionUsage = "write host=HOST,header=NAME and one of src=FILE, env=NAME or cmd=PROGRAM"

// ParseInjection reads host=HOST[:PORT] and header=NAME with one of src=FILE, env=NAME and
// cmd=PROGRAM, and optionally prefix=TEXT and ttl=DURATION, all separated by commas.
func ParseInjection(s string) (Injection, error) {
	fields, err := secret.ParseFields(s, "injection", injectionUsage, "host", "header", "prefix")
	if err != nil {
		return Injection{}, errkind.Invalid(err)
	}
	var ttl time.Duration
	if text, ok := fields["ttl"]; ok {
		if ttl, err = units.ParseDuration(text); err != nil {
			return Injection{}, errkind.Invalid(fmt.Errorf("injection ttl: %w", err))
		}
	}
	i := Injection{fields["host"], fields["header"], fields["prefix"], Secret{File: fields["src"], Env: fields["env"], Command: fields["cmd"], TTL: ttl}}
	_, err = i.rule()
	return i, errkind.Invalid(err)
}

// Format keeps the value out of logs.
func (i Injection) Format(f fmt.State, _ rune) { fmt.Fprintf(f, "header %s for %s", i.Header, i.Host) }

func (i Injection) rule() (inject.Rule, error) {
	if i.Host == "" || i.Header == "" || secret.Spec(i.From).Sources() != 1 {
		return inject.Rule{}, errors.New("an injection has a host, a header and exactly one source: " + injectionUsage)
	}
	rule, err := inject.NewRule(i.Host, i.Header)
	if err != nil {
		return rule, fmt.Errorf("injection: %w", err)
	}
	if inject.CheckValue(i.Prefix) != nil {
		return rule, fmt.Errorf("%v: the prefix is too long, or has a control character", i)
	}
	return rule, nil
}

// bindInjections keeps nil and empty apart.
func bindInjections(all []Injection) ([]Injection, error) {
	if len(all) > inject.MaxRules {
		return nil, fmt.Errorf("there are %d injections, and the limit is %d", len(all), inject.MaxRules)
	}
	all = slices.Clone(all)
	seen := map[inject.Rule]bool{}
	for n, i := range all {
		rule, err := i.rule()
		if err != nil {
			return nil, err
		} else if seen[rule] {
			return nil, fmt.Errorf("%v is given twice: keep one", i)
		}
		seen[rule] = true
		i.From.ID = secret.IDFrom(rule.Header + "-for-" + strings.TrimPrefix(rule.Host, "*."))
		bound, err := secret.Spec(i.From).Bind()
		if err != nil {
			return nil, err
		}
		if _, err := inject.Text(i.Prefix, bound.Value); err != nil && bound.Value != nil {
			return nil, fmt.Errorf("%v: %w", i, err)
		}
		all[n].From = Secret(bound)
	}
	return all, nil
}
