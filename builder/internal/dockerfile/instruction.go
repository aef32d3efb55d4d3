package dockerfile

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
)

// apply evaluates one instruction in s.
func (p *planner) apply(s *stage, command instructions.Command) (err error) {
	if arg, ok := command.(*instructions.ArgCommand); ok {
		s.variables, err = p.declare(arg, s.variables)
		return invalid(err)
	}
	if err := p.expand(command, s.variables); err != nil {
		return invalid(err)
	}
	switch c := command.(type) {
	case *instructions.EnvCommand:
		if err := p.spent.spend(len(c.Env) * (len(c.Env) + len(s.variables))); err != nil {
			return invalid(err)
		}
	case *instructions.RunCommand:
		if err := p.spent.spend(s.variables.size()); err != nil {
			return invalid(err)
		}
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

// declare returns scope with the arguments of an ARG. Each takes its value from
// the command line, else its default, else the ARG of that name before any FROM.
func (p *planner) declare(command *instructions.ArgCommand, scope variables) (variables, error) {
	for _, arg := range command.Args {
		if err := p.spent.spend(len(scope) + len(p.globals)); err != nil {
			return scope, err
		}
		p.declared[arg.Key] = true
		value, set := p.opts.BuildArgs[arg.Key]
		if !set && arg.Value != nil {
			var err error
			if value, err = p.expander(scope)(*arg.Value); err != nil {
				return scope, err
			}
			set = true
		}
		if !set {
			value, set = expansion{planner: p, scope: p.globals}.Get(arg.Key)
		}
		if set {
			scope = scope.with(arg.Key, value)
		}
	}
	return scope, p.spent.spend(0)
}

// expand replaces the variables in an instruction, where Docker does.
func (p *planner) expand(command instructions.Command, scope variables) error {
	if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		if err := c.Expand(p.expander(scope)); err != nil {
			return err
		}
	}
	if c, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok {
		return c.ExpandRaw(p.heredocExpander(scope))
	}
	return nil
}

func (p *planner) expose(s *stage, c *instructions.ExposeCommand) error {
	for _, word := range c.Ports {
		specs, err := p.expander(s.variables)(word)
		if err != nil {
			return err
		}
		for _, spec := range strings.Fields(specs) {
			if err := s.expose(spec, &p.spent); err != nil {
				return err
			}
		}
	}
	return nil
}

// addStep puts a step on top of the stage's files.
func (p *planner) addStep(s *stage, command instructions.Command, action action, read inputs, origins []*origin) {
	added := &step{
		at: p.at(command.Location()), stage: s.name, text: strings.Join(strings.Fields(fmt.Sprint(command)), " "),
		action: action, inputs: read, origins: origins, uncertain: p.uncertain,
		parent: s.files, result: &state{},
	}
	p.steps = append(p.steps, added)
	s.files = added.result
}

// isProxyVariable reports whether RUN sees this build argument with no ARG, and
// without its being part of any cache key.
func isProxyVariable(name string) bool {
	return slices.Contains([]string{"http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"}, strings.ToLower(name))
}
