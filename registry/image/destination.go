package image

import (
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// CheckDestination refuses a name that Write cannot take, so that no work is
// spent first. It also refuses a bare NAME:TAG, which would mean Docker Hub.
func CheckDestination(dest string) error {
	loc, err := parseLocation(dest, "")
	if err == nil && loc.transport == transportRegistry {
		if _, err = name.ParseReference(loc.name); err == nil && !strings.Contains(loc.name, "/") {
			err = fmt.Errorf("write oci:%s for a directory, or HOST/REPO:TAG for a registry", dest)
		}
	}
	if err != nil {
		return fmt.Errorf("destination %s: %w", dest, err)
	}
	return nil
}
