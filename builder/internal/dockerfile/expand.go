package dockerfile

import (
	"fmt"

	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

// maxSubstituted bounds the values put in place of variables in one Dockerfile.
// Forty lines of ENV A=$A$A would otherwise ask for a terabyte.
const maxSubstituted = 16 * units.MiB

// expander returns Docker's expansion of one word.
func (p *planner) expander(scope variables) func(string) (string, error) {
	return p.expanderWith(shell.NewLex(p.escape), scope)
}

func (p *planner) expanderWith(lex *shell.Lex, scope variables) func(string) (string, error) {
	return func(word string) (string, error) {
		expanded, unset, err := lex.ProcessWord(word, metered{scope, &p.substituted})
		p.uncertain = p.uncertain || len(unset) > 0
		if p.substituted > maxSubstituted {
			return "", fmt.Errorf("the variables used so far expand to more than the limit of %s", units.FormatSize(maxSubstituted))
		}
		return expanded, err
	}
}

// metered counts the bytes that it gives out, and past the limit gives none.
type metered struct {
	variables
	used *int64
}

func (m metered) Get(key string) (string, bool) {
	value, set := m.variables.Get(key)
	if *m.used += int64(len(value)); *m.used > maxSubstituted {
		return "", set
	}
	return value, set
}
