package dockerfile

import (
	"context"
	"errors"
	"strings"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/registry/image"
)

// Findings are what Lint learns of a Dockerfile that has no mistake.
type Findings struct {
	Warnings []string
	// Settings are the image's. With Partial, they lack what its base has.
	Settings dockerspec.DockerOCIImageConfig
	Partial  bool
}

// Lint finds the mistakes that need no VM and no network to find. It plans as a
// build does, so what it accepts is not refused later for its form.
func Lint(opts Options) (Findings, error) {
	p, err := planFile(opts, openLayout, true)
	if err != nil {
		return Findings{}, err
	}
	contexts, err := openContexts(opts)
	if err != nil {
		return Findings{}, err
	}
	defer contexts.Close()
	var problems []error
	for _, s := range p.steps {
		for _, o := range s.origins {
			if o.kind != fromContext {
				continue
			}
			err := p.unlessUnknown(s.at, contexts.selectFor(o))
			// The first release passes a line whose owner only the base image knows, and jobs rely on that.
			if a, copies := s.action.(copyAction); copies && strings.Contains(a.chown, unknown) && errors.Is(err, files.ErrNotFound) {
				p.warn(s.at, "%v", err)
			} else {
				problems = append(problems, s.at.locate(err))
			}
		}
	}
	return Findings{p.warnings, p.target.config, p.target.unseen}, errors.Join(problems...)
}

// openLayout opens an image if that takes only the reading of a few small files.
// One that is missing may be made before the build.
func openLayout(name string, opts image.Options) (img *image.Image, err error) {
	if strings.HasPrefix(name, "oci:") {
		if img, err = image.Open(context.Background(), name, opts); !errors.Is(err, image.ErrPlatform) {
			err = nil
		}
	}
	return img, err
}
