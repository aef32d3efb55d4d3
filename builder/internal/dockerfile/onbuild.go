package dockerfile

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// triggerCost is about what parsing one trigger takes. Each heir parses it anew.
const triggerCost = 4 << 10

// runTriggers evaluates the ONBUILD instructions of the stage or image that s
// starts from, as if they stood on the line of its FROM.
func (p *planner) runTriggers(s *stage, triggers []string) error {
	if value := p.builtInArg(argDisableOnbuild); value != "" {
		if disabled, err := strconv.ParseBool(value); err != nil {
			return invalidf("%s is %q: write true or false", argDisableOnbuild, value)
		} else if disabled {
			return nil
		}
	}
	s.stepPrefix = "ONBUILD "
	defer func() { s.stepPrefix = "" }()
	for _, trigger := range triggers {
		command, err := p.parseTrigger(trigger, p.at(p.stages[s.index].Location).line)
		if err = invalid(err); err == nil {
			err = p.evaluate(s, command)
		}
		if err != nil {
			return fmt.Errorf("its base has ONBUILD %s: %w", shorten(strings.Join(strings.Fields(trigger), " ")), err)
		}
	}
	return nil
}

func (p *planner) parseTrigger(trigger string, line int) (instructions.Command, error) {
	if err := p.spent.spend(triggerCost + len(trigger)); err != nil {
		return nil, err
	}
	if _, err := checkSize([]byte(trigger)); err != nil {
		return nil, err
	}
	tree, err := parser.Parse(strings.NewReader(trigger))
	if err != nil {
		return nil, err
	}
	if len(tree.AST.Children) != 1 {
		return nil, errors.New("a trigger must be one instruction")
	}
	node := tree.AST.Children[0]
	node.StartLine, node.EndLine = line, line
	node.PrevComment = nil // ParseCommand crashes on a check comment
	command, err := instructions.ParseCommand(node)
	if err != nil {
		return nil, err
	}
	return command, checkForm(command, node.Flags)
}
