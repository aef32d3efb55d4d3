package project

import (
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

const maxIgnoreFile = 1 << 20

// rule is one line of an ignore file.
type rule struct {
	parts   []string // a glob for each element of a path, or "**"
	depth   int      // of the directory that has the file
	negated bool
	dirOnly bool
}

// ruleset has the outermost file's rules first. The last that matches decides.
type ruleset []rule

// withFile adds the rules of dir's ignore file. If they cannot be read that is
// an error, since going on would show what they were meant to hide.
func (rules ruleset) withFile(dir *os.File, depth int) (ruleset, error) {
	// A link to a .gitignore is natural here, and the rules never reach a guest.
	f, err := openAt(dir, IgnoreFile, fileFlags&^unix.O_NOFOLLOW)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxIgnoreFile {
		return nil, fmt.Errorf("%q must be a regular file of at most %d bytes", f.Name(), maxIgnoreFile)
	}
	text, err := io.ReadAll(io.LimitReader(f, maxIgnoreFile))
	if err != nil {
		return nil, err
	}
	more, err := parseRules(text, depth)
	if err != nil {
		return nil, fmt.Errorf("%s:%w", path.Clean(f.Name()), err)
	}
	return slices.Concat(rules, more), nil
}

func parseRules(text []byte, depth int) (ruleset, error) {
	var rules ruleset
	for i, line := range strings.Split(string(textfile.Normalize(text)), "\n") {
		pattern := strings.TrimRight(line, " \t")
		if pattern == "" || pattern[0] == '#' {
			continue
		}
		if strings.HasSuffix(pattern, `\`) && pattern != line {
			pattern = line[:len(pattern)+1] // an escaped space
		}
		r, ok := parseRule(pattern)
		if !ok {
			return nil, fmt.Errorf(`%d: not a pattern: close each [ with ], write ranges such as [0-9] in place of [:digit:], and write a \ as \\`, i+1)
		}
		r.depth = depth
		rules = append(rules, r)
	}
	return rules, nil
}

func parseRule(pattern string) (r rule, ok bool) {
	pattern, r.negated = strings.CutPrefix(pattern, "!")
	pattern, r.dirOnly = strings.CutSuffix(pattern, "/")
	if !strings.Contains(pattern, "/") {
		r.parts = []string{"**"}
	}
	for part := range strings.SplitSeq(pattern, "/") {
		if part == "" || part == "." {
			continue
		}
		part = strings.ReplaceAll(part, "[!", "[^")
		if _, err := path.Match(part, ""); err != nil || strings.Contains(part, "[:") {
			return r, false
		}
		r.parts = append(r.parts, part)
	}
	if n := len(r.parts); n > 0 && r.parts[n-1] == "**" {
		r.parts = append(r.parts, "*") // what is inside, not the directory itself
	}
	return r, true
}

func (rules ruleset) ignores(path []string, isDir bool) bool {
	for _, r := range slices.Backward(rules) {
		if (isDir || !r.dirOnly) && r.matches(path[r.depth:]) {
			return !r.negated
		}
	}
	return false
}

// matches works from the end, where nearly every rule fails at once.
func (r rule) matches(names []string) bool {
	part, name := len(r.parts)-1, len(names)-1
	star, starName := -1, 0 // the latest "**", and the name that it would take next
	for name >= 0 {
		switch {
		case part >= 0 && r.parts[part] == "**":
			star, starName = part, name
			part--
		case part >= 0 && matchName(r.parts[part], names[name]):
			part, name = part-1, name-1
		case star >= 0:
			starName--
			part, name = star-1, starName
		default:
			return false
		}
	}
	return !slices.ContainsFunc(r.parts[:part+1], func(left string) bool { return left != "**" })
}

func matchName(glob, name string) bool {
	matched, _ := path.Match(glob, name) // checked when it was parsed
	return matched
}
