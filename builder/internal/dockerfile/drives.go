package dockerfile

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/base/diskspace"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/boot"
	"github.com/sbxkit/sbxkit/rootfs"
	"github.com/sbxkit/sbxkit/rootfs/ext4"
)

// volumeSize is the room for all of a Dockerfile's cache mounts. The file is sparse.
const volumeSize = 8 << 30

// write makes the drives of the step's VM, and runs it.
func (a *runAction) write(ctx context.Context, b *Build, s *step, layer io.Writer) error {
	for _, what := range a.missing {
		b.logf("warning: %s: %s was not given, so the step runs without it", s.at, what)
	}
	j := job{command: a.command, mounts: a.seeded(), agents: a.agents, offline: a.offline, dir: b.cache.TempPath()}
	defer os.RemoveAll(j.dir)
	if err := b.prepareRun(ctx, s.parent); err != nil {
		return err
	}
	j.rootfs = b.root.path
	if len(s.origins) > 0 {
		j.project = b.cache.TempPath()
		defer os.Remove(j.project)
		if err := writeBindDrive(ctx, j.project, s.origins); err != nil {
			return fmt.Errorf("preparing bind mounts: %w", err)
		}
	}
	if slices.ContainsFunc(a.mounts, func(m wire.Mount) bool { return m.Device == boot.StateDevice }) {
		volume, err := b.lockVolume(ctx)
		if err != nil {
			return fmt.Errorf("preparing cache mounts: %w", err)
		}
		defer b.releaseVolume(volume)
		j.state = volume.Name()
	}
	return diskspace.Explain(b.runJob(ctx, j, layer), b.opts.CacheDir)
}

// prepareRun writes the step's root filesystem while the runner gets ready.
func (b *Build) prepareRun(ctx context.Context, from *state) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var runner sync.WaitGroup
	defer runner.Wait()
	runner.Go(func() { b.runner.prepare(ctx) })
	if err := b.root.moveTo(ctx, from.layers); err != nil {
		cancel()
		return fmt.Errorf("writing the step's root filesystem: %w", err)
	}
	return nil
}

func writeBindDrive(ctx context.Context, path string, origins []*origin) error {
	archive := path + ".tar"
	defer os.Remove(archive)
	err := writeFile(archive, func(out io.Writer) error {
		w := files.NewWriter(out, files.Memory{})
		for i, o := range origins {
			if err := w.Mirror(ctx, o.sources[0], bindSource(i)); err != nil {
				return err
			}
		}
		return w.Close()
	})
	if err == nil {
		_, err = rootfs.Write(ctx, path, []rootfs.Layer{tarFile(archive)}, rootfs.Options{})
	}
	return err
}

// lockVolume returns the drive of the cache mounts, once no other build has it:
// two kernels cannot share one ext4. That suits every sharing mode.
func (b *Build) lockVolume(ctx context.Context) (*os.File, error) {
	if b.opts.NoCache && !b.volumeReset {
		b.cache.Forget(stepcache.Volumes, b.identity())
		b.volumeReset = true
	}
	path, err := b.cache.File(stepcache.Volumes, b.identity(), func(path string) error {
		return ext4.WriteEmpty(path, ext4.EmptyOptions{Size: volumeSize, Journal: true})
	})
	if err != nil {
		return nil, err
	}
	return flock.Wait(ctx, path, 0, func() { b.logf("waiting for another build to finish with the cache mounts") })
}

// releaseVolume keeps the drive for later builds, unless a secret got into it.
func (b *Build) releaseVolume(volume *os.File) {
	defer os.Remove(volume.Name())
	defer volume.Close()
	for data, err := range sparse.Data(volume) {
		if err == nil {
			err = b.secrets.Scan(io.NewSectionReader(volume, data.Offset, data.Length))
		}
		if err != nil {
			b.logf("warning: the cache mounts were emptied: %v", err)
			b.cache.Forget(stepcache.Volumes, b.identity())
			return
		}
	}
}
