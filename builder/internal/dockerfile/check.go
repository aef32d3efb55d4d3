package dockerfile

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/linter"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// maxViolations is how many broken checks one error lists.
const maxViolations = 20

// startChecks reads the check directive. Docker's build checks are a matter of
// style, so they are heard only where it says error=true.
func (s *syntax) startChecks(text []byte) error {
	options, _, location, _ := parser.ParseDirective("check", text)
	config, err := linter.ParseLintOptions(options)
	if err != nil {
		return s.at(location).locate(invalidf("%w: write it like # check=skip=NAME,NAME;error=true", err))
	}
	if config.ReturnAsError {
		s.notes = append(s.notes, fmt.Sprintf("%s: Docker's checks of undefined variables and of FROM's arguments and platform are not run here", s.at(location)))
		config.Warn = func(rule, _, _, message string, location []parser.Range) {
			if len(s.violations) < maxViolations {
				s.violations = append(s.violations, s.at(location).locate(invalidf("%s: change it, or add skip=%s to # check=", message, rule)))
			}
		}
	}
	s.checks = linter.New(config) // never nil: the parser would crash on a check comment
	return nil
}

// checkFile runs the checks that hold for every stage, built or not.
func (s *syntax) checkFile(tree *parser.Result) {
	for _, warning := range tree.Warnings {
		if rule := &linter.RuleNoEmptyContinuation; warning.URL == rule.URL {
			s.checks.Run(rule, []parser.Range{*warning.Location}, rule.Format())
		}
	}
	for i, stage := range s.stages {
		if rule := &linter.RuleReservedStageName; stage.Name == scratch || stage.Name == "context" {
			s.checks.Run(rule, stage.Location, rule.Format(stage.Name))
		}
		if rule := &linter.RuleDuplicateStageName; s.stageNamed(stage.Name, i) >= 0 {
			s.checks.Run(rule, stage.Location, rule.Format(stage.Name))
		}
	}
	nodes, lead := tree.AST.Children[len(s.globals):], 0
	for _, node := range nodes {
		switch node.Value {
		case strings.ToLower(node.Value):
			lead++
		case strings.ToUpper(node.Value):
			lead--
		}
	}
	usual, name := strings.ToUpper, "uppercase"
	if lead > 0 {
		usual, name = strings.ToLower, "lowercase"
	}
	for _, node := range nodes {
		if rule := &linter.RuleConsistentInstructionCasing; node.Value != usual(node.Value) {
			s.checks.Run(rule, node.Location(), rule.Format(node.Value, name))
		}
	}
}

// check runs the checks of an instruction that s is about to take.
func (p *planner) check(s *stage, command instructions.Command) {
	if !p.checks.ReturnAsError {
		return
	}
	checks, name := p.checks.WithMergedConfigFromComments(command.Comments()), strings.ToUpper(command.Name())
	report := func(broken bool, rule linter.LinterRuleI, message string) {
		if broken {
			checks.Run(rule, command.Location(), message)
		}
	}
	secret := func(key string) {
		report(namesASecret(key), &linter.RuleSecretsUsedInArgOrEnv, linter.RuleSecretsUsedInArgOrEnv.Format(name, key))
	}
	legacy := func(pairs instructions.KeyValuePairs) {
		report(len(pairs) > 0 && pairs[0].NoDelim, &linter.RuleLegacyKeyValueFormat, linter.RuleLegacyKeyValueFormat.Format(name))
	}
	shellForm := func(line instructions.ShellDependantCmdLine) {
		rule, broken := &linter.RuleJSONArgsRecommended, line.PrependShell && len(s.config.Shell) == 0
		report(broken && !s.unseen, rule, rule.Format(name))
		if _, skipped := checks.SkippedRules[rule.Name]; broken && s.unseen && !skipped && !checks.SkipAll {
			p.warn(p.at(command.Location()), "unless the base image sets SHELL, the build fails the check %s: write %s as a JSON list", rule.Name, name)
		}
	}
	switch c := command.(type) {
	case *instructions.ArgCommand:
		for _, arg := range c.Args {
			secret(arg.Key)
		}
	case *instructions.EnvCommand:
		legacy(c.Env)
		for _, pair := range c.Env {
			secret(pair.Key)
		}
	case *instructions.LabelCommand:
		legacy(c.Labels)
	case *instructions.CmdCommand:
		shellForm(c.ShellDependantCmdLine)
	case *instructions.EntrypointCommand:
		shellForm(c.ShellDependantCmdLine)
	case *instructions.WorkdirCommand:
		report(!s.ownWorkdir && !path.IsAbs(c.Path) && !strings.HasPrefix(c.Path, unknown), &linter.RuleWorkdirRelativePath, linter.RuleWorkdirRelativePath.Format(c.Path))
		s.ownWorkdir = true
	case *instructions.ExposeCommand:
		for _, port := range c.Ports {
			_, protocol, _ := strings.Cut(port, "/")
			literal := !strings.Contains(port, "$")
			report(literal && protocol != strings.ToLower(protocol), &linter.RuleExposeProtoCasing, linter.RuleExposeProtoCasing.Format(port))
			report(literal && strings.Contains(port, ":"), &linter.RuleExposeInvalidFormat, linter.RuleExposeInvalidFormat.Format(port))
		}
	}
	if name == "CMD" || name == "ENTRYPOINT" || name == "HEALTHCHECK" {
		again := slices.Contains(s.once, name)
		if report(again, &linter.RuleMultipleInstructionsDisallowed, linter.RuleMultipleInstructionsDisallowed.Format(name)); !again {
			s.once = append(s.once, name)
		}
	}
}

// namesASecret judges a variable by the words between its underscores.
func namesASecret(key string) bool {
	has := func(words string) bool {
		return slices.ContainsFunc(strings.Split(strings.ToLower(key), "_"), func(word string) bool { return slices.Contains(strings.Fields(words), word) })
	}
	return has("password passwd pword psw secret token key apikey auth credential credentials") && !has("file public version")
}
