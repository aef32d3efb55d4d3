package builds

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/sbxkit/sbxkit/builder"
)

// callersStages tell of the caller's own steps and commands. The others may name
// the operator's stores and kernel.
var callersStages = []string{"dockerfile", "rootfs", "start", "ready", "rehearsal"}

var (
	stepLine = regexp.MustCompile(`^\s*step \d+/\d+, line (\d+): .*?( \(cached\))?$`)
	// command is how the builder names a start or ready command, which has no line here.
	command   = regexp.MustCompile(`/bin/sh -c .*? \(` + recipePath + `:0\)`)
	errorLine = regexp.MustCompile(`^.*?\.Dockerfile:(\d+): (?:RUN \[.*?(?:\]|\.\.\.): )?`)
)

// progress passes the builder's log on to the caller. Each write is of whole lines.
type progress struct {
	job   *job
	stage string
}

func (p *progress) Write(text []byte) (int, error) {
	for line := range strings.Lines(string(text)) {
		line = strings.TrimRight(line, "\n")
		if stage, ok := strings.CutPrefix(line, "==> "); ok {
			p.stage = stage
			p.job.build.logf("%s", line)
		} else if match := stepLine.FindStringSubmatch(line); match != nil {
			at := p.job.file.at(match[1])
			p.job.build.logf("[%s] %s%s", at.step, at.title, match[2])
		} else if slices.Contains(callersStages, p.stage) {
			p.job.build.logf("%s", p.job.scrub(line))
		}
	}
	return len(text), nil
}

// scrub takes the host's directories out of a text, and our way to run a command.
func (j *job) scrub(text string) string {
	return strings.NewReplacer(j.cacheDir(j.tenant.ID), "...", j.Dirs.Cache, "...", j.Dirs.Data, "...").Replace(command.ReplaceAllString(text, "the command"))
}

// explain returns what the caller may know of a failure. The operator is told the rest.
func (j *job) explain(err error) *reason {
	if _, ok := errors.AsType[stopped](err); ok {
		why := &reason{Message: err.Error()}
		if j.file == nil {
			why.Step = baseStep
		}
		return why
	}
	stage, ok := errors.AsType[*builder.StageError](err)
	if !ok || !slices.Contains(callersStages, stage.Stage) && !errorLine.MatchString(stage.Err.Error()) {
		j.Log.Warn(fmt.Sprintf("build %s of %s failed", buildID(j.build.id), j.tenant.Name), "error", err)
		return &reason{Message: "the gateway failed: its log has the reason, under build " + buildID(j.build.id)}
	}
	why := &reason{Message: stage.Stage + ": " + stage.Err.Error(), Step: lastStep}
	if match := errorLine.FindStringSubmatch(why.Message); match != nil {
		at := j.file.at(match[1])
		why.Message, why.Step = fmt.Sprintf("[%s] %s: %s", at.step, at.title, why.Message[len(match[0]):]), at.step
	}
	why.Message = j.scrub(strings.TrimSpace(why.Message + "\n" + stage.Output))
	return why
}
