// Package report presents a build's result as HTML, JSON or Markdown. File
// names and guest output are text in all three, whatever they hold.
package report

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/sbxkit/sbxkit/builder"
)

func formatOf(path string) (func(io.Writer, *builder.Result) error, error) {
	switch strings.ToLower(filepath.Ext(path)) {
	case ".html", ".htm":
		return HTML, nil
	case ".json":
		return JSON, nil
	case ".md", ".markdown":
		return Markdown, nil
	}
	return nil, fmt.Errorf("report %s: end its name in .html, .json or .md", path)
}

// Prepare checks a report's name and makes its directory, so that a mistake
// shows before the build and not after it.
func Prepare(path string) error {
	if _, err := formatOf(path); err != nil {
		return err
	}
	return os.MkdirAll(filepath.Dir(path), 0o777)
}

// WriteFile writes a report in the format that the file's extension names.
func WriteFile(path string, result *builder.Result) error {
	write, err := formatOf(path)
	if err != nil {
		return err
	}
	var page bytes.Buffer
	if err := write(&page, result); err != nil {
		return err
	}
	return os.WriteFile(path, page.Bytes(), 0o666)
}

// AppendSummary adds the Markdown report to a file such as $GITHUB_STEP_SUMMARY.
func AppendSummary(path string, result *builder.Result) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	return errors.Join(Markdown(f, result), f.Close())
}

// JSON writes the result, with its restore time and the bytes of guest memory
// of each kind.
func JSON(w io.Writer, result *builder.Result) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(struct {
		*builder.Result
		RestoreNanos int64 `json:"restoreNanos,omitempty"`
		Memory       any   `json:"memory"`
	}{result, result.RestoreTime().Nanoseconds(), memoryBytes(result.Memory)})
}
