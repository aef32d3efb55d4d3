// Package templates holds the example templates, and starts new ones from them.
package templates

import (
	"bytes"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed starter.yaml base terminal chromium code-interpreter-v1
var embedded embed.FS

// ErrNoExample means that no example has the name.
var ErrNoExample = errors.New("no such example")

// Examples returns the names of the examples.
func Examples() []string { return []string{"base", "chromium", "code-interpreter-v1", "terminal"} }

// Init writes an example into dir, and returns the paths that it wrote. With no
// example named it writes a recipe to fill in, and a Dockerfile unless dir has
// one. If any file is in the way, it writes none and the error is fs.ErrExist.
func Init(dir, example string) ([]string, error) {
	sources, err := choose(dir, example)
	if err != nil {
		return nil, err
	}
	for name := range sources {
		// The recipe's loader takes these spellings too, so a new file would hide them.
		for _, spelling := range []string{name, strings.Replace(name, ".yaml", ".yml", 1)} {
			if found := find(dir, spelling); found != "" {
				return nil, fmt.Errorf("%s: %w, so nothing was written: name another directory", found, fs.ErrExist)
			}
		}
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, err
	}
	var written []string
	for _, name := range slices.Sorted(maps.Keys(sources)) {
		target := filepath.Join(dir, name)
		if err := create(target, sources[name]); err != nil {
			for _, file := range written {
				os.Remove(file)
			}
			return nil, err
		}
		written = append(written, target)
	}
	return written, nil
}

// choose returns the embedded file for each name that is to be written.
func choose(dir, example string) (map[string]string, error) {
	if example == "" {
		sources := map[string]string{"template.yaml": "starter.yaml"}
		if find(dir, "Dockerfile") == "" {
			sources["Dockerfile"] = "terminal/Dockerfile"
		}
		return sources, nil
	}
	name := strings.ToLower(example)
	if !slices.Contains(Examples(), name) {
		return nil, fmt.Errorf("%w: %q is not one of %s", ErrNoExample, example, strings.Join(Examples(), ", "))
	}
	entries, err := embedded.ReadDir(name)
	sources := map[string]string{}
	for _, entry := range entries {
		sources[entry.Name()] = path.Join(name, entry.Name())
	}
	return sources, err
}

// find returns the path of the file in dir that has name in any letter case.
func find(dir, name string) string {
	entries, _ := os.ReadDir(dir) // create reports a directory that cannot be used
	for _, entry := range entries {
		if strings.EqualFold(entry.Name(), name) {
			return filepath.Join(dir, entry.Name())
		}
	}
	return ""
}

func create(target, source string) error {
	data, err := embedded.ReadFile(source)
	if err != nil {
		return err
	}
	mode := fs.FileMode(0o666)
	if bytes.HasPrefix(data, []byte("#!")) {
		mode = 0o777
	}
	file, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Close()); err != nil {
		os.Remove(target)
	}
	return err
}
