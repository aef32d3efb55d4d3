package registry

import (
	"errors"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

func openRemote(Ref, Options) (backend.Backend, error) { return nil, errors.ErrUnsupported }
