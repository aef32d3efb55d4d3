package dockerfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

const (
	maxFileSize     = 16 << 20 // of a Dockerfile or an ignore file
	maxInstructions = 10_000
)

// syntax is a parsed Dockerfile that uses nothing but what we honour.
type syntax struct {
	file    string
	escape  rune
	globals []*instructions.ArgCommand
	stages  []*instructions.Stage
}

func (s *syntax) at(location []parser.Range) position {
	if len(location) == 0 {
		return position{file: s.file}
	}
	return position{s.file, location[0].Start.Line}
}

// stageNamed returns the index of the stage of that name, or -1.
func (s *syntax) stageNamed(name string) int {
	return slices.IndexFunc(s.stages, func(stage *instructions.Stage) bool {
		return name != "" && strings.EqualFold(stage.Name, name)
	})
}

func readText(path string) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && info.Size() > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileSize>>20)
	}
	return textfile.Read(path)
}

func parse(file string, text []byte) (*syntax, error) {
	s := &syntax{file: file}
	if frontend, _, location, ok := parser.DetectSyntax(text); ok && !isStandardFrontend(frontend) {
		return nil, s.at(location).locate(invalidf("the frontend %s is not supported: only docker/dockerfile's syntax is", frontend))
	}
	if found := modifier.FindAllIndex(text, maxModifiers+1); len(found) > maxModifiers {
		at := position{file, 1 + bytes.Count(text[:found[maxModifiers][0]], []byte("\n"))}
		return nil, at.locate(invalidf("more than %d variables have a modifier, as in ${A:-b}: move scripts into files", maxModifiers))
	}
	tree, err := parser.Parse(bytes.NewReader(text))
	if err != nil {
		at := position{file: file}
		if located, ok := errors.AsType[*parser.LocationError](err); ok {
			at = s.at(located.Locations[0])
		}
		if err.Error() == "unterminated heredoc" { // the parser has no sentinel for it
			err = fmt.Errorf("%w: its last line must hold the delimiter alone, with no spaces around it", err)
		}
		return nil, at.locate(invalid(err))
	}
	if len(tree.AST.Children) > maxInstructions {
		return nil, s.at(nil).locate(invalidf("more than %d instructions", maxInstructions))
	}
	s.escape = tree.EscapeToken
	var problems []error
	for _, node := range tree.AST.Children {
		if err := s.add(node); err != nil {
			problems = append(problems, s.at(node.Location()).locate(invalid(err)))
			if len(s.stages) == 0 {
				break // all that follows would be reported as coming before FROM
			}
		}
	}
	if len(problems) == 0 && len(s.stages) == 0 {
		return nil, s.at(nil).locate(invalidf("there is no FROM instruction"))
	}
	return s, errors.Join(problems...)
}

func isStandardFrontend(name string) bool {
	name, _, _ = strings.Cut(name, "@")
	return slices.ContainsFunc([]string{"docker/dockerfile", "docker/dockerfile-upstream"}, func(standard string) bool {
		return strings.Contains("/"+name+":", "/"+standard+":")
	})
}

func (s *syntax) add(node *parser.Node) error {
	instruction, err := instructions.ParseInstruction(node)
	if err != nil {
		return err
	}
	if stage, ok := instruction.(*instructions.Stage); ok {
		if i := s.stageNamed(stage.Name); i >= 0 {
			return fmt.Errorf("the stage on line %d is named %s too", s.at(s.stages[i].Location).line, stage.Name)
		}
		s.stages = append(s.stages, stage)
		return nil
	}
	command := instruction.(instructions.Command)
	if len(s.stages) > 0 {
		s.stages[len(s.stages)-1].AddCommand(command)
		return cmp.Or(checkInstruction(command), checkFlags(node.Flags))
	}
	arg, ok := command.(*instructions.ArgCommand)
	if !ok {
		return errors.New("only ARG may come before the first FROM")
	}
	s.globals = append(s.globals, arg)
	return nil
}

func checkInstruction(command instructions.Command) error {
	switch c := command.(type) {
	case *instructions.OnbuildCommand:
		return errors.New("ONBUILD is not supported: put the instruction in the Dockerfile that needs it")
	case *instructions.RunCommand:
		if instructions.GetNetwork(c) == instructions.NetworkHost {
			return errors.New("RUN --network=host is not supported: allow host.sbx.internal:PORT in the recipe's network")
		}
	}
	return nil
}

// checkFlags names the flags that we honour, so that one which a newer parser
// learns is refused and not ignored.
func checkFlags(flags []string) error {
	honoured := []string{"--mount", "--network", "--from", "--chown", "--chmod", "--link", "--exclude", "--parents", "--checksum", "--unpack",
		"--interval", "--timeout", "--start-period", "--start-interval", "--retries"}
	for _, flag := range flags {
		if name, _, _ := strings.Cut(flag, "="); !slices.Contains(honoured, name) {
			return fmt.Errorf("%s is not supported", name)
		}
	}
	return nil
}
