package dockerfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/moby/patternmatcher/ignorefile"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
)

// buildContext is the context directory, less what its ignore file hides.
type buildContext struct {
	files.Tree
	io.Closer
}

// contexts holds the main context under "", and named ones by their directories.
type contexts map[string]*buildContext

func openContexts(opts Options) (contexts, error) {
	// As in Docker, an ignore file of the Dockerfile's own comes first.
	main, err := openContext(cmp.Or(opts.Context, filepath.Dir(opts.File)), opts.File+".dockerignore")
	return contexts{"": main}, err
}

func (c contexts) selectFor(o *origin) error {
	if c[o.context] == nil {
		named, err := openContext(o.context)
		if err != nil {
			return err
		}
		c[o.context] = named
	}
	return o.selectFrom(c[o.context])
}

func (c contexts) Close() (err error) {
	for _, context := range c {
		err = errors.Join(err, context.Close())
	}
	return err
}

func openContext(path string, ignoreFiles ...string) (*buildContext, error) {
	dir, err := files.OpenDir(path)
	if err != nil {
		return nil, invalidf("opening the build context: %w", err)
	}
	for _, file := range append(ignoreFiles, filepath.Join(path, ".dockerignore")) {
		tree, err := applyIgnoreFile(dir, file)
		if err == nil {
			return &buildContext{tree, dir}, nil
		}
		if !errors.Is(err, fs.ErrNotExist) {
			dir.Close()
			return nil, invalid(err)
		}
	}
	return &buildContext{dir, dir}, nil
}

func applyIgnoreFile(tree files.Tree, file string) (files.Tree, error) {
	text, err := readText(file)
	if err != nil {
		return nil, err
	}
	var patterns []string
	at := position{file: file}
	for line := range bytes.Lines(text) {
		at.line++
		pattern, err := ignorefile.ReadAll(bytes.NewReader(line))
		if err == nil {
			_, err = files.Ignore(tree, "/", pattern)
		}
		if err != nil {
			return nil, at.locate(err)
		}
		patterns = append(patterns, pattern...)
	}
	if tree, err = files.Ignore(tree, "/", patterns); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return tree, nil
}
