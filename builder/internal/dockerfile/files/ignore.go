package files

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
)

// IgnoredError says that a file exists, but that a pattern hides it.
type IgnoredError struct{ Name string }

func (e *IgnoredError) Error() string {
	return e.Name[1:] + " is excluded by .dockerignore: add the line !" + e.Name[1:] + " there"
}

// Is makes an ignored file count as missing.
func (e *IgnoredError) Is(target error) bool { return target == fs.ErrNotExist }

// Ignore hides the files under dir that patterns match, as .dockerignore does.
func Ignore(tree Tree, dir string, patterns []string) (Tree, error) {
	if len(patterns) == 0 {
		return tree, nil
	}
	for _, pattern := range patterns {
		// Some patterns are only found wrong when they are first used.
		if _, err := patternmatcher.MatchesOrParentMatches("x", []string{strings.TrimPrefix(pattern, "!")}); err != nil || pattern == "!" {
			return nil, badPattern(pattern)
		}
	}
	matcher, err := patternmatcher.New(patterns)
	if err != nil {
		return nil, err
	}
	return &ignoring{tree, strings.TrimSuffix(dir, "/") + "/", matcher}, nil
}

func badPattern(pattern string) error {
	return fmt.Errorf("%q is not a valid pattern: for a plain [, write [[]", pattern)
}

type ignoring struct {
	Tree
	prefix  string
	matcher *patternmatcher.PatternMatcher
}

func (t *ignoring) Lstat(name string) (Info, error) {
	relative, inside := strings.CutPrefix(name, t.prefix)
	if !inside || relative == "" {
		return t.Tree.Lstat(name)
	}
	hidden, err := t.matcher.MatchesOrParentMatches(relative)
	if err != nil {
		return Info{}, err
	}
	info, err := t.Tree.Lstat(name)
	switch {
	case !hidden || missing(err):
		return info, err
	case err == nil && info.IsDir() && t.mayExcept(relative):
		// A hidden directory stays if an exception keeps something in it.
		if children, err := list(t, name, "*"); err != nil || len(children) > 0 {
			return info, err
		}
	}
	return Info{}, &IgnoredError{name}
}

// mayExcept reports whether some "!" pattern could match a file below dir. It
// saves reading directories such as node_modules.
func (t *ignoring) mayExcept(dir string) bool {
	return slices.ContainsFunc(t.matcher.Patterns(), func(pattern *patternmatcher.Pattern) bool {
		return pattern.Exclusion() && leadsTo(strings.Split(dir, "/"), strings.Split(pattern.String(), "/"))
	})
}

func leadsTo(dir, pattern []string) bool {
	for i := range min(len(dir), len(pattern)) {
		if strings.Contains(pattern[i], "**") {
			return true
		}
		if ok, _ := path.Match(pattern[i], dir[i]); !ok {
			return false
		}
	}
	return true
}
