package image

import (
	"encoding/json"
	"fmt"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Settings returns Config.Config with the fields that only Docker has: the
// health check, the shell and the ONBUILD triggers.
func (img *Image) Settings() (dockerspec.DockerOCIImageConfig, error) {
	var stored struct {
		Config dockerspec.DockerOCIImageConfigExt
	}
	if len(img.RawConfig) > 0 {
		if err := json.Unmarshal(img.RawConfig, &stored); err != nil {
			return dockerspec.DockerOCIImageConfig{}, fmt.Errorf("the image's configuration is %w: %w", ErrCorrupt, err)
		}
	}
	return dockerspec.DockerOCIImageConfig{ImageConfig: img.Config.Config, DockerOCIImageConfigExt: stored.Config}, nil
}

// WithSettings returns a copy of img that has those settings.
func (img *Image) WithSettings(settings dockerspec.DockerOCIImageConfig) (*Image, error) {
	out, err := img.sealed()
	if err != nil {
		return nil, err
	}
	if out.RawConfig, err = json.Marshal(dockerspec.DockerOCIImage{Image: out.Config, Config: settings}); err != nil {
		return nil, err
	}
	// Read back, since sealed keeps RawConfig only while Config is exactly what it holds.
	out.Config = ocispec.Image{}
	if err := json.Unmarshal(out.RawConfig, &out.Config); err != nil {
		return nil, err
	}
	return out.sealed()
}
