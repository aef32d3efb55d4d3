package files

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/rootfs"
)

// ErrNotFound means that a tree has nothing of a source's name.
var ErrNotFound = errors.New("not found")

// Source is a file, or a directory with all that it holds, ready to be copied.
type Source struct {
	// Name is the path that selected it, before links were followed.
	Name string
	Open Opener
	// Entries starts with the source itself; a directory precedes its content.
	Entries []Entry
	// Unpack has an archive extracted in place of being copied.
	Unpack bool
}

// Opener opens an Entry by its Path.
type Opener func(path string) (io.ReadCloser, error)

// Entry is a file of a Source.
type Entry struct {
	Info
	Path     string // in the tree
	Relative string // to the source; empty for the source itself
	Digest   string // of a regular file's content, once a Hasher has set it
}

// Download returns the host's file at hostPath as a source with the given name,
// and with the mode that Docker gives to what it has fetched.
func Download(name, hostPath string, size int64, sum digest.Digest, modified time.Time) Source {
	if modified.IsZero() {
		modified = madeAt()
	}
	header := tar.Header{Typeflag: tar.TypeReg, Mode: 0o600, Size: size, ModTime: modified}
	return Source{
		Name:    "/" + name,
		Open:    func(string) (io.ReadCloser, error) { return os.Open(hostPath) },
		Entries: []Entry{{Info: Info{Header: header}, Path: "/" + name, Digest: sum.Encoded()}},
	}
}

// Selector is one source argument of COPY, with the flags that bear on it.
type Selector struct {
	Pattern string
	Exclude []string
	Parents bool
	// Literal says that Pattern has no wildcards, whatever it looks like.
	Literal bool
}

// Check finds a malformed pattern with no tree at hand.
func (s Selector) Check() error {
	s.Pattern = path.Join("/", s.Pattern)
	if hasWildcard(s.Pattern) && !s.Literal {
		if _, err := glob(Memory{}, s.Pattern); err != nil {
			return err
		}
	}
	_, err := Ignore(Memory{}, "/", s.Exclude)
	return err
}

// Select returns what s names in tree. As in Docker, a wildcard may match
// nothing, links are followed in the argument but not below it, and .. stops at the root.
func Select(tree Tree, s Selector) ([]Source, error) {
	pattern, kept := s.Pattern, ""
	if s.Parents {
		var pivoted bool
		if pattern, kept, pivoted = strings.Cut(s.Pattern, "/./"); !pivoted {
			pattern, kept = "/", s.Pattern
		}
		kept = path.Join("/", kept)[1:]
		if !hasWildcard(s.Pattern) {
			if _, _, err := find(tree, path.Join("/", s.Pattern)); err != nil {
				return nil, err
			}
		}
	}
	names := []string{path.Join("/", pattern)}
	if hasWildcard(pattern) && !s.Literal {
		var err error
		if names, err = glob(tree, names[0]); err != nil {
			return nil, err
		}
	}
	var patterns []string
	if kept != "" {
		patterns = []string{"*", "!" + kept}
	}
	var sources []Source
	for _, name := range names {
		source, err := selectOne(tree, name, append(patterns, s.Exclude...))
		if err != nil {
			return nil, err
		}
		if len(source.Entries) > 0 {
			sources = append(sources, source)
		}
	}
	return sources, nil
}

func selectOne(tree Tree, name string, exclude []string) (Source, error) {
	resolved, info, err := find(tree, name)
	if err != nil {
		return Source{}, err
	}
	source := Source{Name: name, Open: tree.Open}
	if !info.IsDir() {
		// Patterns are matched against a lone file's own name.
		own := "/" + path.Base(name)
		filtered, err := Ignore(Memory{own: ""}, "/", exclude)
		if err != nil {
			return Source{}, err
		}
		if _, hidden := filtered.Lstat(own); hidden == nil {
			source.Entries = []Entry{{Info: info, Path: resolved}}
		}
		return source, nil
	}
	if tree, err = Ignore(tree, resolved, exclude); err != nil {
		return Source{}, err
	}
	err = source.walk(tree, Entry{Info: info, Path: resolved})
	return source, err
}

// find resolves name, and explains why if it is not there.
func find(tree Tree, name string) (string, Info, error) {
	resolved, err := Resolve(tree, name)
	if err != nil {
		return "", Info{}, err
	}
	info, err := tree.Lstat(resolved)
	if _, ignored := errors.AsType[*IgnoredError](err); ignored || !missing(err) {
		return resolved, info, err
	}
	if resolved != name {
		return "", Info{}, fmt.Errorf("%s not found: it leads through a symbolic link that dangles or points outside", name[1:])
	}
	return "", Info{}, fmt.Errorf("%s %w", name[1:], ErrNotFound)
}

func (s *Source) walk(tree Tree, entry Entry) error {
	if len(s.Entries) == rootfs.MaxFiles {
		return fmt.Errorf("%s holds more than %d files", s.Name, rootfs.MaxFiles)
	}
	s.Entries = append(s.Entries, entry)
	if !entry.IsDir() {
		return nil
	}
	children, err := list(tree, entry.Path, "*")
	if err != nil {
		return err
	}
	for _, child := range children {
		child.Relative = path.Join(entry.Relative, child.Relative)
		if err := s.walk(tree, child); err != nil {
			return err
		}
	}
	return nil
}

// list returns the visible files in dir whose names match a valid pattern.
func list(tree Tree, dir, pattern string) ([]Entry, error) {
	names, err := tree.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, 0, len(names))
	for _, name := range names {
		if ok, _ := path.Match(pattern, name); !ok {
			continue
		}
		entry := Entry{Path: path.Join(dir, name), Relative: name}
		if entry.Info, err = tree.Lstat(entry.Path); err == nil {
			entries = append(entries, entry)
		} else if !missing(err) {
			return nil, err
		}
	}
	return entries, nil
}

func hasWildcard(s string) bool { return strings.ContainsAny(s, "*?[") }

// glob returns the names that match an absolute pattern.
func glob(tree Tree, pattern string) ([]string, error) {
	names := []string{"/"}
	for part := range strings.SplitSeq(pattern[1:], "/") {
		if _, err := path.Match(part, ""); err != nil {
			return nil, badPattern(pattern[1:])
		}
		var next []string
		for _, dir := range names {
			matches, err := match(tree, dir, part)
			if err != nil {
				return nil, err
			}
			next = append(next, matches...)
		}
		names = next
	}
	return names, nil
}

func match(tree Tree, dir, pattern string) ([]string, error) {
	resolved, err := Resolve(tree, dir)
	if err != nil {
		return nil, err
	}
	if info, err := tree.Lstat(resolved); missing(err) || err == nil && info.Typeflag != tar.TypeDir {
		return nil, nil
	}
	children, err := list(tree, resolved, pattern)
	var names []string
	for _, child := range children {
		names = append(names, path.Join(dir, child.Relative))
	}
	return names, err
}
