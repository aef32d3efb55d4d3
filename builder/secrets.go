package builder

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/redact"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// searchSnapshot refuses a template that holds a build secret. The root
// filesystem was searched before it was cached.
func (b *build) searchSnapshot(ctx context.Context) error {
	if len(b.opts.Secrets) == 0 {
		return nil
	}
	return b.stage(ctx, "secrets", shortStage, func(context.Context, *Stage) error {
		if err := b.searchConfig(b.bundle.Config); err != nil {
			return err
		}
		for _, file := range [][2]string{
			{"the guest's disk", b.bundle.Scratch}, {"the guest's memory", b.bundle.Memory}, {"the device state", b.bundle.VMState},
		} {
			if err := b.searchFile(file[0], file[1]); err != nil {
				return err
			}
		}
		return b.gate("secrets", true, "no build secret is in the template")
	})
}

func (b *build) searchConfig(config *snapshotfmt.Config) error {
	// Not as JSON, which would escape some of a secret's characters.
	text := fmt.Sprint(*config, config.OnRestore, config.Check)
	return b.leak("the recipe or the image's settings", b.secrets.Scan(strings.NewReader(text)))
}

func (b *build) searchFile(what, path string) error {
	if len(b.opts.Secrets) == 0 {
		return nil
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	scanner, buf := b.secrets.Scanner(), make([]byte, 1<<20)
	for data, err := range sparse.Data(f) {
		if err == nil {
			_, err = io.CopyBuffer(scanner, io.NewSectionReader(f, data.Offset, data.Length), buf)
		}
		if err != nil {
			return b.leak(what, err)
		}
	}
	return nil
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

// classifyLeak makes a secret in a Dockerfile step's layer a failed gate too.
func classifyLeak(err error) error {
	if _, ok := errors.AsType[*redact.LeakError](err); ok {
		return mark(err, ErrGate)
	}
	return err
}
