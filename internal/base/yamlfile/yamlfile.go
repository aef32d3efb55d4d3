// Package yamlfile decodes the YAML files that people write. It is strict, and
// every error has its file, line and key.
//
//	err := yamlfile.Read(path, yamlfile.Fields{
//		"name":   yamlfile.String(&c.Name),
//		"memory": yamlfile.Size(&c.Memory),
//	}.Decode)
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

// MaxSize is the size of the largest file that is read.
const MaxSize = 256 << 10

// Error is a mistake in a file. Several may be joined.
type Error struct {
	File string
	Line int    // 0 when the mistake is in the file as a whole
	Key  string // as "ready.timeout"
	Err  error
}

func (e *Error) Error() string {
	where := e.File
	if e.Line > 0 {
		where += ":" + strconv.Itoa(e.Line)
	}
	if e.Key != "" {
		where += ": " + e.Key
	}
	return where + ": " + e.Err.Error()
}

func (e *Error) Unwrap() error { return e.Err }

// Read decodes the file at path. An empty file is an empty mapping.
func Read(path string, decode Decoder) error {
	data, err := Load(path)
	if err != nil {
		return err
	}
	return Parse(path, data, decode)
}

// Load returns the bytes of the file at path, stopping just past MaxSize so
// that Parse refuses a larger one.
func Load(path string) ([]byte, error) { return textfile.Head(path, MaxSize+1) }

// Parse decodes data, which came from the named file.
func Parse(file string, data []byte, decode Decoder) error {
	if len(data) > MaxSize {
		return &Error{File: file, Err: fmt.Errorf("the file is larger than the limit of %d KiB", MaxSize>>10)}
	}
	data = textfile.Normalize(data)
	if line := findLine(data, 1, func(text []byte) bool { return !utf8.Valid(text) }); line > 0 {
		return &Error{File: file, Line: line, Err: errors.New("the text is not UTF-8: save the file as UTF-8")}
	}
	root, err := onlyDocument(file, data)
	if err == nil {
		err = checkExpansion(file, root)
	}
	if err == nil {
		err = Node{yaml: root, file: file}.Decode(decode)
	}
	if err != nil {
		return errors.Join(err, pasteMarks(file, data))
	}
	return nil
}

// pasteMarks points out what copying from a page leaves, as a likely cause of other errors.
func pasteMarks(file string, data []byte) error {
	if line := findLine(data, 1, func(text []byte) bool { return bytes.HasPrefix(text, []byte("```")) }); line > 0 {
		return &Error{File: file, Line: line, Err: errors.New("this is a Markdown fence: remove the lines with ```")}
	}
	if line := findLine(data, 1, func(text []byte) bool { return bytes.ContainsRune(text, '\u00a0') }); line > 0 {
		return &Error{File: file, Line: line, Err: errors.New("the line has a no-break space, which YAML does not take for a space: type it again")}
	}
	return nil
}

func onlyDocument(file string, data []byte) (*yaml.Node, error) {
	var root *yaml.Node
	documents := yaml.NewDecoder(bytes.NewReader(data))
	for {
		var doc yaml.Node
		switch err := documents.Decode(&doc); {
		case errors.Is(err, io.EOF) && root == nil:
			return &yaml.Node{Kind: yaml.MappingNode}, nil
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, syntaxError(file, data, err)
		case len(doc.Content) == 0 || isNull(doc.Content[0]):
		case root != nil:
			return nil, &Error{File: file, Line: doc.Line, Err: errors.New(`a second document starts here: remove the "---"`)}
		default:
			root = doc.Content[0]
		}
	}
}

// syntaxError moves the line number out of the parser's message, which has no
// type, and adds the cure for the common mistakes.
func syntaxError(file string, data []byte, err error) error {
	message, line := strings.TrimPrefix(err.Error(), "yaml: "), 0
	if _, scanErr := fmt.Sscanf(message, "line %d:", &line); scanErr == nil {
		_, message, _ = strings.Cut(message, ": ")
	}
	tabbed := findLine(data, line, func(text []byte) bool { return bytes.HasPrefix(bytes.TrimLeft(text, " "), []byte("\t")) })
	switch {
	case strings.Contains(message, "mapping values are not allowed"):
		message += `: check the indentation, and put a value that holds ": " in quotes`
		line = max(line, 1)
	case tabbed > 0 && (strings.Contains(message, "tab") || strings.Contains(message, "cannot start any token")):
		message, line = "the line is indented with a tab: YAML wants spaces", tabbed
	case strings.Contains(message, "expected alphabetic or numeric"):
		message += `: put a value that starts with "*" or "&" in quotes`
		line = max(line, 1)
	}
	return &Error{File: file, Line: line, Err: errors.New(message)}
}

// findLine returns the number of the first line from the given one on that matches, or 0.
func findLine(data []byte, from int, matches func(text []byte) bool) int {
	line := 0
	for text := range bytes.Lines(data) {
		if line++; line >= from && matches(text) {
			return line
		}
	}
	return 0
}
