package builder

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// processOf applies the recipe's settings over the image's.
func processOf(image dockerspec.DockerOCIImageConfig, r *recipe.Recipe) snapshotfmt.Process {
	var env []string
	for _, variable := range slices.Concat(image.Env, r.Env) {
		name, _, _ := strings.Cut(variable, "=")
		env = append(slices.DeleteFunc(env, func(v string) bool { return strings.HasPrefix(v, name+"=") }), variable)
	}
	var volumes []string
	for volume := range image.Volumes {
		volumes = append(volumes, path.Join("/", volume))
	}
	slices.Sort(volumes)
	return snapshotfmt.Process{
		User: cmp.Or(r.User, image.User), Workdir: cmp.Or(r.Workdir, image.WorkingDir), Env: env,
		Entrypoint: image.Entrypoint, Cmd: image.Cmd,
		ExposedPorts: slices.Sorted(maps.Keys(image.ExposedPorts)), Labels: image.Labels,
		Volumes: slices.Compact(volumes), StopSignal: image.StopSignal, HealthCheck: healthCheckOf(image),
	}
}

// healthCheckOf returns nil if the image has none, or has turned it off.
func healthCheckOf(image dockerspec.DockerOCIImageConfig) *snapshotfmt.HealthCheck {
	h := image.Healthcheck
	if h == nil || len(h.Test) < 2 {
		return nil
	}
	argv := h.Test[1:]
	switch {
	case h.Test[0] == "CMD":
	case h.Test[0] != "CMD-SHELL":
		return nil
	case len(image.Shell) > 0:
		argv = slices.Concat(image.Shell, argv)
	default:
		argv = slices.Concat([]string{shell, "-c"}, argv)
	}
	return &snapshotfmt.HealthCheck{
		Argv: argv, Interval: h.Interval, Timeout: h.Timeout, StartPeriod: h.StartPeriod, StartInterval: h.StartInterval, Retries: h.Retries,
	}
}

// imageSettings is the inverse of processOf.
func imageSettings(p snapshotfmt.Process) dockerspec.DockerOCIImageConfig {
	settings := dockerspec.DockerOCIImageConfig{ImageConfig: ocispec.ImageConfig{
		User: p.User, WorkingDir: p.Workdir, Env: p.Env, Entrypoint: p.Entrypoint, Cmd: p.Cmd, Labels: p.Labels,
		ExposedPorts: setOf(p.ExposedPorts), Volumes: setOf(p.Volumes), StopSignal: p.StopSignal,
	}}
	if h := p.HealthCheck; h != nil {
		settings.Healthcheck = &dockerspec.HealthcheckConfig{
			Test:     append([]string{"CMD"}, h.Argv...),
			Interval: h.Interval, Timeout: h.Timeout, StartPeriod: h.StartPeriod, StartInterval: h.StartInterval, Retries: h.Retries,
		}
	}
	return settings
}

func setOf(names []string) map[string]struct{} {
	set := map[string]struct{}{}
	for _, name := range names {
		set[name] = struct{}{}
	}
	return set
}
