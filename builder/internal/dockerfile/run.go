package dockerfile

import (
	"fmt"
	"path"
	"runtime"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"golang.org/x/crypto/ssh/agent"

	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// scriptDir is where Docker puts a heredoc that starts with #!.
const scriptDir = "/dev/pipes"

// runAction is RUN.
type runAction struct {
	at      position
	command guest.Command
	mounts  []wire.Mount
	offline bool
	// agents and seeds are those of ssh and cache mounts, by their targets.
	agents map[string]agent.Agent
	seeds  map[string]*origin
	// missing names the optional secrets and agents that the build was not given.
	missing []string
	// read and origins collect what the step reads while it is planned. Origin
	// N is a bind mount's, and appears in the project drive as /N.
	read    inputs
	origins []*origin
}

func (p *planner) planRun(s *stage, c *instructions.RunCommand) error {
	if s.arch != runtime.GOARCH {
		return invalidf("RUN is not supported in a stage for linux/%s, since a microVM here runs %s only: "+
			"write FROM --platform=$BUILDPLATFORM, and cross-compile", s.arch, hostPlatform)
	}
	if err := p.spent.spend(s.variables.size()); err != nil {
		return invalid(err)
	}
	for _, device := range instructions.GetDevices(c) {
		p.warn(p.at(c.Location()), "a microVM gets no device of the host's, so the step runs without %s", device.Name)
	}
	a := &runAction{at: p.at(c.Location()), offline: instructions.GetNetwork(c) == instructions.NetworkNone, read: inputs{}}
	a.agents, a.seeds = map[string]agent.Agent{}, map[string]*origin{}
	line, script := withHeredocs(c.ShellDependantCmdLine)
	a.command = guest.Command{Argv: s.argv(line), Env: p.withProxies(s.variables), User: s.config.User, Dir: s.absolute(".")}
	if len(line.CmdLine) == 0 || a.command.Argv[0] == "" {
		return invalidf("RUN needs a command")
	}
	if err := checkArguments(slices.Concat(a.command.Argv, a.command.Env)...); err != nil {
		return invalid(err)
	}
	if script != "" {
		a.mounts = append(a.mounts, wire.Mount{Target: line.CmdLine[0], File: true, Data: []byte(script), Mode: 0o755})
	}

	a.read.add("the command", append([]string{script, fmt.Sprint(a.offline)}, a.command.Argv...)...)
	a.read.add("the user", a.command.User)
	a.read.add("the working directory", a.command.Dir)
	for _, pair := range s.variables {
		key, value, _ := strings.Cut(pair, "=")
		a.read.add("variable "+key, value)
	}
	for _, mount := range instructions.GetMounts(c) {
		if err := p.planMount(s, a, mount); err != nil {
			return err
		}
	}
	// A mount must not be hidden by a later one on a directory above it.
	slices.SortStableFunc(a.mounts, func(x, y wire.Mount) int { return strings.Compare(x.Target, y.Target) })
	p.addCommand(s, c, a, a.read, a.origins)
	return nil
}

// withHeredocs returns the command that line and its heredocs stand for, and
// the content of the script that it names, if it runs one.
func withHeredocs(line instructions.ShellDependantCmdLine) (_ instructions.ShellDependantCmdLine, script string) {
	if len(line.Files) == 0 {
		return line, ""
	}
	text := strings.Join(line.CmdLine, " ")
	if heredoc, _ := parser.ParseHeredoc(text); heredoc == nil {
		// The shell reads the heredocs itself.
		for _, file := range line.Files {
			text += "\n" + file.Data + file.Name
		}
	} else if text = line.Files[0].Data; line.Files[0].Chomp {
		text = parser.ChompHeredocContent(text)
	}
	if strings.HasPrefix(text, "#!") {
		return instructions.ShellDependantCmdLine{CmdLine: []string{path.Join(scriptDir, path.Base(line.Files[0].Name))}}, text
	}
	return instructions.ShellDependantCmdLine{CmdLine: []string{text}, PrependShell: true}, ""
}
