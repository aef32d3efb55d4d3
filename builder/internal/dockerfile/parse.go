package dockerfile

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"unicode"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/linter"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
)

const (
	maxFileSize     = 16 << 20 // of a Dockerfile or an ignore file
	maxInstructions = 10_000
	// maxWords bounds the parser's memory, which is some hundred bytes for each.
	maxWords = 250_000
)

// syntax is a parsed Dockerfile that uses nothing but what we honour.
type syntax struct {
	file    string
	escape  rune
	globals []*instructions.ArgCommand
	stages  []*instructions.Stage
	notes   []string
	// checks are Docker's build checks, and violations those that fail the build.
	checks     *linter.Linter
	violations []error
}

func (s *syntax) at(location []parser.Range) position {
	if len(location) == 0 {
		return position{file: s.file}
	}
	return position{s.file, location[0].Start.Line}
}

// stageNamed returns the index of the last stage of that name before the given one, or -1.
func (s *syntax) stageNamed(name string, before int) int {
	for i, stage := range slices.Backward(s.stages[:before]) {
		if name != "" && strings.EqualFold(stage.Name, name) {
			return i
		}
	}
	return -1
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
		return nil, s.at(location).locate(invalidf("the frontend %s is not supported, since it is a program for BuildKit: write # syntax=docker/dockerfile:1", frontend))
	}
	if line, err := checkSize(text); err != nil {
		return nil, position{file, line}.locate(invalid(err))
	}
	if err := s.startChecks(text); err != nil {
		return nil, err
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
		return nil, s.at(nil).locate(invalidf("it has more than %d instructions: join some", maxInstructions))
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
		return nil, s.at(nil).locate(invalidf("there is no FROM instruction: start with one, as in FROM debian"))
	}
	s.checkFile(tree)
	return s, errors.Join(problems...)
}

// checkSize refuses text that would cost too much to parse, and names a line if it can.
func checkSize(text []byte) (line int, err error) {
	words := 0
	for range bytes.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		if words++; words > maxWords {
			return 0, fmt.Errorf("it has more than %d words: move scripts and data into files", maxWords)
		}
	}
	if found := modifier.FindAllIndex(text, maxModifiers+1); len(found) > maxModifiers {
		return 1 + bytes.Count(text[:found[maxModifiers][0]], []byte("\n")),
			fmt.Errorf("more than %d variables have a modifier, as in ${A:-b}: move scripts into files", maxModifiers)
	}
	return 0, nil
}

func isStandardFrontend(name string) bool {
	name, _, _ = strings.Cut(name, "@")
	return slices.ContainsFunc([]string{"docker/dockerfile", "docker/dockerfile-upstream"}, func(standard string) bool {
		return strings.Contains("/"+name+":", "/"+standard+":")
	})
}

func (s *syntax) add(node *parser.Node) error {
	instruction, err := instructions.ParseInstructionWithLinter(node, s.checks)
	if err != nil {
		return withFix(err, node)
	}
	if stage, ok := instruction.(*instructions.Stage); ok {
		if i := s.stageNamed(stage.Name, len(s.stages)); i >= 0 {
			s.notes = append(s.notes, fmt.Sprintf("%s: the stage on line %d is named %s too, and from here on the name is this one's",
				s.at(stage.Location), s.at(s.stages[i].Location).line, stage.Name))
		}
		s.stages = append(s.stages, stage)
		return nil
	}
	command := instruction.(instructions.Command)
	if len(s.stages) > 0 {
		s.stages[len(s.stages)-1].AddCommand(command)
		return checkForm(command, node.Flags)
	}
	arg, ok := command.(*instructions.ArgCommand)
	if !ok {
		return errors.New("only ARG may come before the first FROM: move this line below it")
	}
	s.globals = append(s.globals, arg)
	return nil
}

// withFix adds the cure to an error of the parser's, which has only the cause.
func withFix(err error, node *parser.Node) error {
	forms := map[string]string{
		"FROM": "FROM IMAGE, or FROM IMAGE AS NAME", "COPY": "COPY SOURCE DEST", "ADD": "ADD SOURCE DEST", "ENV": "ENV NAME=value",
		"SHELL": `SHELL ["/bin/bash", "-c"]`, "HEALTHCHECK": "HEALTHCHECK --interval=30s CMD COMMAND", "STOPSIGNAL": "STOPSIGNAL SIGTERM",
	}
	switch form := forms[strings.ToUpper(node.Value)]; {
	case strings.ContainsRune(node.Original, '\u00a0'):
		return fmt.Errorf("%w: the line has a no-break space, so type it again", err)
	case strings.HasPrefix(node.Value, "```"):
		return errors.New("this is a Markdown fence: remove the lines with ```")
	case strings.Contains(err.Error(), "unknown flag"):
		return fmt.Errorf("%w: the stable docker/dockerfile frontend has no such flag, so change or remove it", err)
	case form != "":
		return fmt.Errorf("%w: write it like %s", err, form)
	}
	return err
}

// checkForm refuses what a microVM cannot do. It names the flags that we honour,
// so that one which a newer parser learns is refused and not ignored.
func checkForm(command instructions.Command, flags []string) error {
	if run, ok := command.(*instructions.RunCommand); ok {
		if instructions.GetNetwork(run) == instructions.NetworkHost {
			return errors.New("RUN --network=host is not supported, since a microVM has its own kernel and network: " +
				"remove the flag, and for a server on this machine allow host.sbx.internal:PORT in the recipe's network")
		}
		for _, device := range instructions.GetDevices(run) {
			if device.Required {
				return fmt.Errorf("RUN --device is not supported with required, since a microVM gets no device of the host's: do without %s", device.Name)
			}
		}
	}
	honoured := []string{
		"--mount", "--network", "--security", "--device",
		"--from", "--chown", "--chmod", "--link", "--exclude", "--parents", "--checksum", "--unpack", "--keep-git-dir",
		"--interval", "--timeout", "--start-period", "--start-interval", "--retries",
	}
	for _, flag := range flags {
		if name, _, _ := strings.Cut(flag, "="); !slices.Contains(honoured, name) {
			return fmt.Errorf("%s is not supported: remove it", name)
		}
	}
	return nil
}
