package snapshotfmt

import (
	"errors"
	"fmt"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

var (
	// ErrCorrupt means that bytes do not match their digest or the format.
	ErrCorrupt = errkind.ErrCorrupt
	// ErrNotTemplate means that a manifest is of something else, such as a
	// container image.
	ErrNotTemplate = errors.New("not an sbxkit template")
	// ErrVersion means that a later release wrote the template.
	ErrVersion = errors.New("unknown template format")
	// ErrLimit means that a template is past one of the format's limits.
	ErrLimit = errkind.ErrTooLarge
)

func corruptf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}
