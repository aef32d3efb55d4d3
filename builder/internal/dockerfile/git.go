package dockerfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/gitsource"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/rootfs"
)

// clone gets the files of an ADD of a Git repository. The server is asked on
// every build what a name stands for, and for a commit only once.
func (b *Build) clone(ctx context.Context, o *origin) error {
	ctx, cancel := context.WithTimeoutCause(ctx, b.opts.StepTimeout,
		fmt.Errorf("it had not arrived after %s: if it is slow and not stuck, raise --step-timeout", b.opts.StepTimeout))
	defer cancel()
	tree, err := b.commitTree(ctx, o.git)
	if errors.Is(err, egress.ErrDenied) || errors.Is(err, gitsource.ErrRefused) {
		return invalidf("fetching %s: %v", o.git, err)
	} else if err != nil {
		return fmt.Errorf("fetching %s: %w", o.git, err)
	}
	b.clones = append(b.clones, tree)
	if o.sources, err = files.Select(files.Image{Tree: tree}, o.selector); err != nil || len(o.sources) == 0 || !o.sources[0].Entries[0].IsDir() {
		return invalidf("%s has no directory %s: name one after the colon, or none", o.git, o.git.Subdir)
	}
	return nil
}

func (b *Build) commitTree(ctx context.Context, source *gitsource.Source) (*rootfs.Tree, error) {
	client := &gitsource.Client{
		TempDir: b.cache.TempDir(), HTTP: b.httpClient(), Secrets: b.opts.Secrets, Agent: b.opts.SSH[defaultAgent], Warn: b.logf,
		Dial: func(ctx context.Context, address string) (net.Conn, error) {
			return egress.Dial(ctx, b.opts.Network, address)
		},
	}
	commit, err := client.Resolve(ctx, source)
	if err != nil {
		return nil, err
	}
	key := "git " + source.Key(commit)
	if b.opts.NoCache {
		b.cache.Forget(stepcache.Downloads, key)
	}
	archive, err := b.cache.File(stepcache.Downloads, key, func(path string) error {
		return writeFile(path, func(w io.Writer) error { return client.Export(ctx, source, commit, w) })
	})
	if err != nil {
		return nil, err
	}
	defer os.Remove(archive)
	return rootfs.Load(ctx, b.cache.TempDir(), []rootfs.Layer{tarFile(archive)})
}
