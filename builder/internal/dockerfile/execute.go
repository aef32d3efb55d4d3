package dockerfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/base/decompress"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/redact"
)

// StepResult says how a step went.
type StepResult struct {
	Line        int    `json:"line"`
	Instruction string `json:"instruction"`
	Cached      bool   `json:"cached"`
	// Reason says why a step was not cached.
	Reason   string        `json:"reason,omitempty"`
	Duration time.Duration `json:"durationNanos"`
	// Size is that of the layer, compressed.
	Size int64 `json:"size"`
}

func (b *Build) runSteps(ctx context.Context) ([]StepResult, error) {
	defer func() {
		for _, tree := range b.trees {
			tree.Close()
		}
		clear(b.trees)
		b.root.drop()
	}()
	if !b.opts.NoCache {
		b.importCaches(ctx)
	}
	past := b.readHistory()
	defer b.writeHistory(past)

	var results []StepResult
	for i, s := range b.steps {
		start := time.Now()
		result := StepResult{Line: s.at.line, Instruction: b.secrets.MaskString(s.text)}
		title := fmt.Sprintf("step %d/%d, line %d: %s", i+1, len(b.steps), s.at.line, shorten(result.Instruction))
		layer, err := b.layerOf(ctx, s, func() {
			result.Reason = b.secrets.MaskString(past.explain(s, b.opts.NoCache))
			b.logf("%s (not cached: %s)", title, result.Reason)
		})
		past.record(s, err == nil)
		if err != nil {
			return results, s.at.locate(fmt.Errorf("%s: %w", shorten(result.Instruction), err))
		}
		if result.Cached = result.Reason == ""; result.Cached {
			b.logf("%s (cached)", title)
		}
		s.result.id = hash(s.parent.id, s.inputs.digest(), layer.Digest.String())
		if s.result.layers = s.parent.layers; !layer.Empty() {
			s.result.layers = append(slices.Clip(s.parent.layers), layer.Image())
		}
		result.Duration, result.Size = time.Since(start), layer.Size
		results = append(results, result)
	}
	return results, nil
}

func shorten(text string) string {
	const limit = 72
	if runes := []rune(text); len(runes) > limit {
		return string(runes[:limit-3]) + "..."
	}
	return text
}

// importCaches goes on without a cache that cannot be read: the first build of
// all finds none, and a slow build is better than none.
func (b *Build) importCaches(ctx context.Context) {
	for _, remote := range b.opts.CacheFrom {
		if err := b.cache.Import(ctx, remote); err != nil {
			b.logf("warning: --cache-from: %v", err)
		}
	}
}

// layerOf takes the step's layer from the cache, or calls missed and makes it.
//
// A step that reads other stages has two keys. The first covers those stages
// whole, and costs nothing. The second covers just the files that it reads, so
// that a stage which was built again to the same effect changes nothing here.
func (b *Build) layerOf(ctx context.Context, s *step, missed func()) (stepcache.Layer, error) {
	own := hash(s.parent.id, s.inputs.digest())
	others := s.others(func(other *state) string { return other.id })
	keys := []string{hash(own, "stages", others.digest())}
	layer, found := b.lookUp(ctx, keys[0])
	if !found && len(others) > 0 {
		read, err := b.readStages(ctx, s)
		if err != nil {
			return layer, err
		}
		keys = append(keys, hash(own, "files", read.digest()))
		layer, found = b.lookUp(ctx, keys[1])
		layer.Keys = keys
	}
	var err error
	if found {
		// It may be from a build that did not know of these secrets.
		if err = b.scan(layer); err != nil {
			b.cache.Forget(stepcache.Layers, layer.Digest.String())
		}
	} else {
		missed()
		layer, err = b.cache.WriteLayer(func(w io.Writer) error {
			return s.action.write(ctx, b, s, io.MultiWriter(b.secrets.Scanner(), w))
		})
		layer.Keys = keys
	}
	if leak, ok := errors.AsType[*redact.LeakError](err); ok {
		return layer, errkind.Mark(fmt.Errorf("its layer holds the secret %s, and was not kept: "+
			"a step must not leave a secret in a file, and .dockerignore must hide the secret's own file", leak.ID), ErrStep)
	}
	if err != nil {
		return layer, err
	}
	return layer, b.cache.Keep(layer)
}

func (b *Build) lookUp(ctx context.Context, key string) (stepcache.Layer, bool) {
	if b.opts.NoCache {
		return stepcache.Layer{}, false
	}
	layer, found, err := b.cache.FindLayer(ctx, key)
	if err != nil {
		b.logf("warning: --cache-from: %v", err)
	}
	return layer, found
}

func (b *Build) scan(layer stepcache.Layer) error {
	if len(b.opts.Secrets) == 0 {
		return nil
	}
	blob, err := layer.Image().Open()
	if err != nil {
		return err
	}
	defer blob.Close()
	plain, err := decompress.Reader(blob)
	if err != nil {
		return err
	}
	return b.secrets.Scan(plain)
}
