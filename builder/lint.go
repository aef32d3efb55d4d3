package builder

import (
	"github.com/sbxkit/sbxkit/builder/internal/buildlog"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Lint finds the mistakes in a recipe's Dockerfile that need no VM or network to
// find. Of opts, it uses Recipe, From, Target, BuildArgs and Contexts, and Log for warnings.
func Lint(opts Options) error {
	if err := opts.complete(); err != nil || opts.Recipe.Dockerfile == "" {
		return err
	}
	found, err := dockerfile.Lint(dockerfileOptions(opts.Recipe, opts))
	log := buildlog.New(opts.Log, nil)
	for _, warning := range found.Warnings {
		log.Printf("warning: %s", warning)
	}
	if err != nil {
		return classifySource(err)
	}
	process := processOf(found.Settings, opts.Recipe)
	if found.Partial { // the base image may have what the Dockerfile does not set
		process.Cmd = []string{shell}
		if found.Settings.Healthcheck == nil {
			process.HealthCheck = new(snapshotfmt.HealthCheck)
		}
	}
	return checkImageCommands(opts.Recipe, process)
}

// checkImageCommands refuses a recipe that asks for a command which the image lacks.
func checkImageCommands(r *recipe.Recipe, process snapshotfmt.Process) error {
	for _, c := range commandsOf(r) {
		switch {
		case c.Image && len(process.Entrypoint)+len(process.Cmd) == 0:
			return invalidf("%s:%d: the image has neither ENTRYPOINT nor CMD, so name a command", r.Path, c.Line)
		case c.HealthCheck && process.HealthCheck == nil:
			return invalidf("%s:%d: the image has no HEALTHCHECK, so name a port, a URL or a command", r.Path, c.Line)
		}
	}
	return nil
}
