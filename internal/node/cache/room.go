package cache

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/flock"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// headroom is what a pull leaves free, so that sandboxes can still start.
const headroom = 2 << 20

func (c *Cache) free() (int64, error) {
	var fs unix.Statfs_t
	if err := unix.Statfs(c.path(), &fs); err != nil {
		return 0, err
	}
	if fs.Blocks == 0 { // as for a tmpfs with no limit
		return 0, errors.ErrUnsupported
	}
	if os.Geteuid() == 0 {
		fs.Bavail = fs.Bfree
	}
	return int64(fs.Bavail) * fs.Bsize, nil
}

// size is the space that the whole entry takes, with one sandbox's disk.
func (e *entry) size() int64 {
	size := e.manifest.Template.Files[snapshotfmt.FileScratch].Data
	for _, f := range e.manifest.Template.Files {
		size += f.Data
	}
	return size
}

// lacks is how much of size is not on the disk yet.
func (e *entry) lacks() int64 {
	lacks := e.size()
	for name, f := range e.manifest.Template.Files {
		var stat unix.Stat_t
		if unix.Stat(e.path(name), &stat) == nil {
			lacks -= min(f.Data, stat.Blocks*512)
		}
	}
	return lacks
}

// reserve refuses an entry that cannot fit beside the pulls that are under way.
// Until the returned file is closed, later pulls leave room for this one.
func (e *entry) reserve(ctx context.Context) (*os.File, error) {
	turn, err := flock.Wait(ctx, e.cache.path(entriesDir), 0, nil)
	if err != nil {
		return nil, err
	}
	defer turn.Close()
	if free, err := e.cache.free(); err == nil {
		free = max(0, free-e.promisedToOthers())
		if need := e.lacks() + headroom; need > free {
			return nil, errkind.Mark(fmt.Errorf("it needs %s more, and the disk of %s has %s free: %s",
				units.FormatSize(need), e.cache.dirs.Cache, units.FormatSize(free), e.makeRoom(free)), errNoRoom)
		}
	}
	return flock.Open(e.path(ManifestFile), flock.Shared)
}

// errNoRoom is a full disk that has been explained.
var errNoRoom = fmt.Errorf("%w", syscall.ENOSPC)

func (e *entry) promisedToOthers() (promised int64) {
	digests, _ := e.cache.digests() // with none, nothing is promised
	for _, d := range digests {
		probe, err := flock.Open(e.cache.path(entriesDir, d.Encoded(), ManifestFile), flock.TryExclusive)
		if err == nil {
			probe.Close()
		} else if d != e.manifest.Digest {
			if other, err := e.cache.openEntry(d); err == nil {
				promised += other.lacks()
				other.close()
			}
		}
	}
	return promised
}

// makeRoom says what would let the entry fit. It names a gc only if that one is
// enough, even should it take the files that the entry was to share.
func (e *entry) makeRoom(free int64) string {
	infos, _ := e.cache.List() // with none, no gc is advised
	var pinned []Info
	for _, info := range infos {
		if info.Digest != e.manifest.Digest && (info.InUse || info.Wanted) {
			pinned = append(pinned, info)
		}
	}
	const mib = 1 << 20
	keep := totalSize(infos) - (e.size() + headroom - free)
	switch {
	case keep/mib > totalSize(pinned)/mib:
		return fmt.Sprintf("sbxpull gc --max-size %dMiB makes room", keep/mib)
	case keep >= totalSize(pinned):
		return "sbxpull gc --all makes room"
	case len(pinned) > 0:
		return "the rest of the cache is running or wanted, so stop sandboxes, free space there, or put SBX_HOME on a larger disk"
	}
	return "free space there, or put SBX_HOME on a larger disk"
}

// explainFullDisk is for a disk that filled up with no warning.
func (c *Cache) explainFullDisk(err error) error {
	if (errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)) && !errors.Is(err, errNoRoom) {
		return errkind.Mark(fmt.Errorf("%w: free space on the disk of %s and pull again (what has arrived is kept), or give up unfinished pulls and unused templates with sbxpull gc --all",
			err, c.dirs.Cache), errNoRoom)
	}
	return err
}

// dropIfEmpty removes an entry that never got a page, unless another process holds it.
func (e *entry) dropIfEmpty() {
	journal, err := os.Stat(e.path(journalFile))
	if err == nil && journal.Size() == 0 {
		_, _ = e.cache.evict(e.manifest.Digest) // gc takes it otherwise
	}
}
