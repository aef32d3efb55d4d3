package dockerfile

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/sbxkit/sbxkit/internal/base/units"
)

const (
	// maxExpanded bounds what a Dockerfile's variables and settings grow to. Forty
	// lines of ENV A=$A$A would otherwise ask for a terabyte.
	maxExpanded = 16 * units.MiB
	// maxModifiers and maxNesting bound the lexer's recursion, in a file and in a word.
	maxModifiers = 4096
	maxNesting   = 16
	// patternCost is the memory that one byte of a pattern takes once it is compiled.
	patternCost = 256
)

var (
	errExpanded = fmt.Errorf("the variables and settings so far expand to more than the limit of %s: keep large values in files", units.FormatSize(maxExpanded))
	// modifier matches the start of ${NAME:-word}, ${NAME#pattern} and their like.
	modifier = regexp.MustCompile(`\$\{([\pL\p{Nd}_]*|[@*#?$!-])([:+?#%/-])`)
)

// budget counts towards maxExpanded.
type budget int64

func (b *budget) spend(bytes int) error {
	if *b += budget(bytes); int64(*b) > maxExpanded {
		return errExpanded
	}
	return nil
}

// unknown is what lint takes for the value of a variable that only an image which
// it cannot see could set. It marks all that is made from it, errors included.
const unknown = "\u2039unknown\u203a"

// expander returns Docker's expansion of one word.
func (p *planner) expander(s *stage) func(string) (string, error) {
	return (&expansion{spent: &p.spent, in: s, escape: p.escape, quotes: true}).expand
}

// heredocExpander is for a heredoc, in which quotes are plain text.
func (p *planner) heredocExpander(s *stage) func(string) (string, error) {
	return (&expansion{spent: &p.spent, in: s, escape: '\\'}).expand
}

// expansion gives the lexer its variables, and past the limit gives none.
type expansion struct {
	spent  *budget
	in     *stage
	escape rune
	quotes bool
	// guessed says that the current word has used an unknown value.
	guessed bool
}

func (e *expansion) Keys() []string { return e.in.variables.Keys() }

func (e *expansion) Get(key string) (string, bool) {
	if e.spent.spend(len(e.in.variables)) != nil {
		return "", true
	}
	value, set := e.in.variables.Get(key)
	if !set && e.in.unseen {
		value, set = unknown, true
	}
	if e.spent.spend(len(value)) != nil {
		return "", true
	}
	e.guessed = e.guessed || strings.Contains(value, unknown)
	return value, set
}

func (e *expansion) expand(word string) (string, error) {
	if _, err := e.chargePatterns(word, "", 0); err != nil {
		return "", err
	}
	e.guessed = false
	expanded, err := e.process(word)
	if e.guessed && !strings.Contains(expanded, unknown) {
		expanded += unknown
	}
	return expanded, err
}

func (e *expansion) process(word string) (string, error) {
	lex := shell.NewLex(e.escape)
	lex.SkipProcessQuotes = !e.quotes
	expanded, _, err := lex.ProcessWord(word, e)
	return expanded, cmp.Or(e.spent.spend(0), err)
}

// chargePatterns pays for each ${NAME/pattern/text}, ${NAME#pattern} and
// ${NAME%pattern} before the lexer, which cannot be stopped, sees it: their cost
// is the product of two values. It returns what follows the first unquoted stop.
func (e *expansion) chargePatterns(text, stop string, depth int) (rest string, err error) {
	for quoted := false; text != "" && err == nil; {
		first := text[:1]
		text = text[1:]
		switch {
		case first == stop && !quoted:
			return text, nil
		case first == string(e.escape):
			text = text[min(1, len(text)):]
		case first == `"` && e.quotes:
			quoted = !quoted
		case first == "'" && e.quotes && !quoted:
			_, text, _ = strings.Cut(text, "'")
		case first != "$":
		case strings.HasPrefix(text, "$"):
			text = text[1:]
		case strings.HasPrefix(text, "{"):
			text, err = e.chargeBraces(text[1:], depth+1)
		}
	}
	return "", err
}

// variableName is what the lexer takes for a name.
var variableName = regexp.MustCompile(`^(\p{Nd}+|[@*#?$!-]|[\pL\p{Nd}_]*)`)

// chargeBraces takes the text after "${", and returns what follows its "}".
func (e *expansion) chargeBraces(text string, depth int) (rest string, err error) {
	if depth > maxNesting {
		return "", fmt.Errorf("variables are nested past the limit of %d: set the inner ones with ARG first", maxNesting)
	}
	name := variableName.FindString(text)
	text = text[len(name):]
	rest = text
	if strings.HasPrefix(text, "/") {
		text = strings.TrimPrefix(text[1:], "/")
		if rest, err = e.chargePatterns(text, "/", depth); err != nil {
			return "", err
		}
	} else if !strings.HasPrefix(text, "#") && !strings.HasPrefix(text, "%") {
		return e.chargePatterns(text, "}", depth)
	}
	if rest, err = e.chargePatterns(rest, "}", depth); err != nil {
		return "", err
	}
	operands := text[:len(text)-len(rest)]
	expanded, _ := e.process(operands) // the whole word gives the same error
	value, _ := e.in.variables.Get(name)
	return rest, e.spent.spend(max(len(value), patternCost) * (len(expanded) + len(operands)))
}
