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

func openContext(opts Options) (*buildContext, error) {
	path := cmp.Or(opts.Context, filepath.Dir(opts.File))
	dir, err := files.OpenDir(path)
	if err != nil {
		return nil, invalidf("opening the build context: %w", err)
	}
	// As in Docker, an ignore file of the Dockerfile's own comes first.
	for _, file := range []string{opts.File + ".dockerignore", filepath.Join(path, ".dockerignore")} {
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
