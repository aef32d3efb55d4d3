package main

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

var bareShell = regexp.MustCompile(`^(?i:CMD)\s+\[?\s*"?(\S*/)?(ba|z|da|a)?sh"?\s*]?$`)

// startAdvice says what the recipe in dir leaves cold, if its image may have a server.
func startAdvice(dir string) string {
	r, err := recipe.Load(dir)
	if err != nil || r.Start != nil {
		return ""
	}
	text, _ := textfile.Read(r.Dockerfile) // lint reports a Dockerfile that cannot be read
	tree, err := parser.Parse(bytes.NewReader(text))
	if err != nil {
		return ""
	}
	var commands []string
	for _, node := range tree.AST.Children {
		switch strings.ToUpper(node.Value) {
		case "FROM":
			commands = nil
		case "CMD", "ENTRYPOINT":
			commands = append(commands, strings.TrimSpace(node.Original))
		}
	}
	command := fmt.Sprintf("%.80s", printable.Text(strings.Join(commands, " ")))
	if bareShell.MatchString(command) {
		return ""
	} else if command == "" {
		command = "the base image's CMD"
	}
	return fmt.Sprintf(`"start" is off, so %s does not run before the snapshot. If that is a server, nothing will be warm `+
		`until you turn on "start: image" and "ready" in %s`, command, r.Path)
}
