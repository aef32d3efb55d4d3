package builder

import (
	"context"
	"errors"
	"fmt"

	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/node/publish"
)

// searchSnapshot refuses a template that holds a build secret. The root
// filesystem was searched before it was cached.
func (b *build) searchSnapshot(ctx context.Context) error {
	if len(b.opts.Secrets) == 0 {
		return nil
	}
	return b.stage(ctx, "secrets", shortStage, func(context.Context, *Stage) error {
		if err := b.leak(publish.Search(b.secrets, b.bundle, nil)); err != nil {
			return err
		}
		return b.gate("secrets", true, "no build secret is in the template")
	})
}

func (b *build) searchFile(what, path string) error {
	return b.leak(what, b.secrets.Pages().ScanFile(path))
}

// leak turns the outcome of a search into that of a gate.
func (b *build) leak(where string, err error) error {
	if found, ok := errors.AsType[*redact.LeakError](err); ok {
		return b.gate("secrets", false, "the secret %q is in %s, so nothing was published: use it only through RUN --mount=type=secret, and keep no copy", found.ID, where)
	}
	if err != nil {
		return fmt.Errorf("searching %s for secrets: %w", where, err)
	}
	return nil
}
