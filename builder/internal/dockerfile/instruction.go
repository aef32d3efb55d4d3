package dockerfile

import (
	"fmt"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
)

// apply evaluates one instruction in s.
func (p *planner) apply(s *stage, command instructions.Command) error {
	if arg, ok := command.(*instructions.ArgCommand); ok {
		p.check(s, command)
		return invalid(p.declare(s, arg))
	}
	if err := p.expand(s, command); err != nil {
		return invalid(err)
	}
	p.check(s, command)
	switch c := command.(type) {
	case *instructions.EnvCommand:
		if err := p.spent.spend(len(c.Env) * (len(c.Env) + len(s.variables))); err != nil {
			return invalid(err)
		}
	case *instructions.RunCommand:
		return p.planRun(s, c)
	case *instructions.CopyCommand:
		return p.planCopy(s, c)
	case *instructions.AddCommand:
		return p.planAdd(s, c)
	case *instructions.WorkdirCommand:
		return p.planWorkdir(s, c)
	case *instructions.ExposeCommand:
		return invalid(p.expose(s, c))
	}
	return invalid(s.configure(command))
}

// expand replaces the variables in an instruction, where Docker does.
func (p *planner) expand(s *stage, command instructions.Command) error {
	if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		if err := c.Expand(p.expander(s)); err != nil {
			return err
		}
	}
	if c, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok {
		return c.ExpandRaw(p.heredocExpander(s))
	}
	return nil
}

func (p *planner) expose(s *stage, c *instructions.ExposeCommand) error {
	for _, word := range c.Ports {
		specs, err := p.expander(s)(word)
		if err != nil {
			return err
		}
		for _, spec := range strings.Fields(specs) {
			if err := p.unlessUnknown(p.at(c.Location()), s.expose(spec, &p.spent)); err != nil {
				return err
			}
		}
	}
	return nil
}

// addCommand is addStep for an instruction.
func (p *planner) addCommand(s *stage, command instructions.Command, action action, read inputs, origins []*origin) {
	p.addStep(s, p.at(command.Location()), s.stepPrefix+strings.Join(strings.Fields(fmt.Sprint(command)), " "), action, read, origins)
}

// addStep puts a step on top of the stage's files.
func (p *planner) addStep(s *stage, at position, text string, action action, read inputs, origins []*origin) {
	added := &step{
		at: at, stage: s.name, text: text, action: action, inputs: read, origins: origins,
		parent: s.files, result: &state{depth: s.files.depth + 1},
	}
	p.steps = append(p.steps, added)
	s.files = added.result
}
