package files

import (
	"archive/tar"
	"context"
	_ "crypto/sha256" // go-digest looks it up by name
	"errors"
	"fmt"
	"io"
	"path"
	"runtime"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"
)

// Hasher digests the content of sources. It reads no file whose stamp it knows.
type Hasher struct {
	// Known holds digests by stamp, from an earlier build.
	Known map[string]string
	// Seen collects this build's, to be the next one's Known.
	Seen map[string]string
}

// Hash sets the Digest of each of the source's regular files.
func (h *Hasher) Hash(ctx context.Context, source Source) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range source.Entries {
		entry := &source.Entries[i]
		if entry.Typeflag != tar.TypeReg || entry.Digest != "" || groupCtx.Err() != nil {
			continue
		}
		if entry.Digest = h.Known[entry.Stamp]; entry.Digest == "" {
			group.Go(func() (err error) {
				entry.Digest, err = copyContent(io.Discard, source.Open, *entry)
				return err
			})
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if h.Seen == nil {
		h.Seen = map[string]string{}
	}
	for _, entry := range source.Entries {
		if entry.Stamp != "" && entry.Digest != "" {
			h.Seen[entry.Stamp] = entry.Digest
		}
	}
	return ctx.Err()
}

// copyContent writes a regular file to w and returns its digest.
func copyContent(w io.Writer, open Opener, entry Entry) (string, error) {
	file, err := open(entry.Path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	digester := digest.SHA256.Digester()
	if _, err := io.CopyN(io.MultiWriter(w, digester.Hash()), file, entry.Size); errors.Is(err, io.EOF) {
		return "", entry.changed()
	} else if err != nil {
		return "", err
	}
	sum := digester.Digest().Encoded()
	return sum, entry.expect(sum)
}

// expect fails if the file is no longer as it was hashed, or a layer would be
// cached under the key of other content.
func (e Entry) expect(sum string) error {
	if e.Digest != "" && sum != e.Digest {
		return e.changed()
	}
	return nil
}

func (e Entry) changed() error {
	return fmt.Errorf("%s changed during the build: build again", e.Path[1:])
}

// Fingerprints yields, for each hashed file, its name and all that a copy keeps
// of it. Times are left out, as in Docker: a fresh checkout changes them all.
func (s Source) Fingerprints(yield func(name, fingerprint string) bool) {
	for _, e := range s.Entries {
		fingerprint := fmt.Sprintf("%c %o %d:%d %d,%d %q %q %s",
			e.Typeflag, e.Mode, e.Uid, e.Gid, e.Devmajor, e.Devminor, e.Linkname, e.PAXRecords, e.Digest)
		if !yield(path.Join(".", s.Name, e.Relative), fingerprint) {
			return
		}
	}
}
