package sandbox

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

const (
	maxName   = 63
	maxLabels = 16 << 10 // bytes of keys and values
)

func checkName(name string) error {
	const alphanumeric = "abcdefghijklmnopqrstuvwxyz0123456789"
	switch lower := strings.ToLower(name); {
	case name == "":
	case len(name) > maxName || len(lower) != len(name) || !strings.Contains(alphanumeric, lower[:1]) || strings.Trim(lower, alphanumeric+"._-") != "":
		return fmt.Errorf("%.100q is not a sandbox's name: use up to %d letters, digits, '.', '_' and '-', starting with a letter or a digit", name, maxName)
	case wire.IsID(lower):
		return fmt.Errorf("the name %q looks like an id: choose another", name)
	}
	return nil
}

func checkLabels(labels map[string]string) error {
	size := 0
	for key, value := range labels {
		if size += len(key) + len(value); key == "" || strings.Contains(key, "=") || strings.ContainsFunc(key+value, unicode.IsControl) {
			return fmt.Errorf("the label %.100q needs a key without =, and no control character", key+"="+value)
		}
	}
	if size > maxLabels {
		return fmt.Errorf("the labels come to %d bytes, over the limit of %d", size, maxLabels)
	}
	return nil
}

// Filter chooses sandboxes. The zero Filter matches all.
type Filter struct{ terms map[string][]string }

// ParseFilter reads terms of the forms label=KEY, label=KEY=VALUE, name=NAME,
// template=REF and state=STATE. A sandbox must have every label, and match one
// term of each other kind. A template is also matched by its digest, or without its tag.
func ParseFilter(terms ...string) (Filter, error) {
	f := Filter{map[string][]string{}}
	for _, term := range terms {
		kind, value, _ := strings.Cut(term, "=")
		switch kind = strings.ToLower(strings.TrimSpace(kind)); {
		case value == "" || !slices.Contains([]string{"label", "name", "template", "state"}, kind):
			return f, fmt.Errorf("%w: the filter %.100q is not known: write label=KEY[=VALUE], name=NAME, template=REF or state=STATE", ErrInvalidOption, term)
		case kind == "state" && !slices.Contains([]State{StateStarting, StateWarm, StateRunning, StatePaused, StateFailed}, State(strings.ToLower(value))):
			return f, fmt.Errorf("%w: there is no state %.100q: write starting, warm, running, paused or failed", ErrInvalidOption, value)
		}
		f.terms[kind] = append(f.terms[kind], value)
	}
	return f, nil
}

// ChoosesState reports whether a term names a state.
func (f Filter) ChoosesState() bool { return len(f.terms["state"]) > 0 }

// Match reports whether the filter chooses a sandbox.
func (f Filter) Match(info Info) bool {
	for _, label := range f.terms["label"] {
		key, want, hasValue := strings.Cut(label, "=")
		if value, has := info.Labels[key]; !has || hasValue && value != want {
			return false
		}
	}
	oneOf := func(kind string, match func(string) bool) bool {
		return len(f.terms[kind]) == 0 || slices.ContainsFunc(f.terms[kind], match)
	}
	return oneOf("name", func(name string) bool { return strings.EqualFold(name, info.Name) }) &&
		oneOf("state", func(state string) bool { return strings.EqualFold(state, string(info.State)) }) &&
		oneOf("template", func(ref string) bool {
			rest, ok := strings.CutPrefix(info.Template, ref)
			return ref == info.Digest || ref == info.Template+":latest" || ok && (rest == "" || strings.ContainsAny(rest[:1], ":@") && !strings.Contains(rest, "/"))
		})
}
