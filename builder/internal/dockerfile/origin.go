package dockerfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/gitsource"
)

type originKind int

const (
	fromContext originKind = iota
	fromStage              // or from an image
	fromHeredoc
	fromURL
	fromGit
)

// origin is where one argument of COPY or ADD, or one bind mount, gets its files.
type origin struct {
	kind originKind
	// selector's Pattern is a heredoc's name, or a URL, for those kinds.
	selector files.Selector
	// context is the directory of a named context, or empty for the main one.
	context  string
	stage    *stage
	git      *gitsource.Source
	heredoc  string
	checksum string
	unpack   bool

	// sources are found by Plan, or for a stage by Run, if they are needed.
	sources []files.Source
}

func (o *origin) selectFrom(tree files.Tree) (err error) {
	if o.sources, err = files.Select(tree, o.selector); err == nil {
		return nil
	}
	if o.kind == fromStage {
		return blame(fmt.Errorf("from %s: %w", o.stage.name, err))
	}
	if errors.Is(err, files.ErrNotFound) {
		err = fmt.Errorf("%w in the build context: add it there, or set the recipe's context to the directory that has it", err)
	}
	return blame(err)
}

// blame marks the error of a file operation as the Dockerfile's, unless the
// host is at fault.
func blame(err error) error {
	_, fromHost := errors.AsType[*fs.PathError](err)
	if fromHost && !errors.Is(err, syscall.ENAMETOOLONG) || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return invalid(err)
}

// digestInto hashes the sources and adds them to read.
func (o *origin) digestInto(ctx context.Context, read inputs, hasher *files.Hasher) error {
	for i := range o.sources {
		source := &o.sources[i]
		source.Unpack = o.unpack
		if err := hasher.Hash(ctx, *source); err != nil {
			return err
		}
		for name, fingerprint := range source.Fingerprints {
			// Two URLs, or a heredoc and a file, can have one name.
			read.add("file "+name, read["file "+name], fingerprint)
		}
	}
	return nil
}

// gather digests all that steps read from outside the build.
func (b *Build) gather(ctx context.Context) error {
	var hasher files.Hasher
	note := "digests " + b.identity()
	if !b.opts.NoCache {
		b.cache.ReadNote(note, &hasher.Known)
	}
	for _, s := range b.steps {
		for _, o := range s.origins {
			err := b.findSources(ctx, o)
			if err == nil {
				err = o.digestInto(ctx, s.inputs, &hasher)
			}
			if err != nil {
				return s.at.locate(err)
			}
		}
		others := s.others(func(other *state) string { return other.planned })
		s.result.planned = hash(s.parent.planned, s.inputs.digest(), others.digest())
	}
	return b.cache.WriteNote(note, hasher.Seen)
}

func (b *Build) findSources(ctx context.Context, o *origin) error {
	switch o.kind {
	case fromContext:
		return b.contexts.selectFor(o)
	case fromHeredoc:
		return o.selectFrom(files.Memory{o.selector.Pattern: o.heredoc})
	case fromURL:
		return b.download(ctx, o)
	case fromGit:
		return b.clone(ctx, o)
	}
	return nil
}

// readStages finds the files that s takes from other stages, and digests them.
func (b *Build) readStages(ctx context.Context, s *step) (inputs, error) {
	read := inputs{}
	for _, o := range s.origins {
		if o.kind != fromStage {
			continue
		}
		tree, err := b.tree(ctx, o.stage.files)
		if err != nil {
			return nil, fmt.Errorf("reading %s: %w", o.stage.name, err)
		}
		if err := o.selectFrom(tree); err != nil {
			return nil, err
		}
		if err := o.digestInto(ctx, read, &files.Hasher{}); err != nil {
			return nil, err
		}
	}
	return read, nil
}

// describe returns what the origin asks for, as part of a cache key.
func (o *origin) describe() string { return fmt.Sprintf("%d %t %#v", o.kind, o.unpack, o.selector) }
