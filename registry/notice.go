package registry

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

// A registry has no place for leases, and a push may have no right to list or
// delete. So there only the prune writes: a notice, which is an untagged
// manifest whose digest anyone can work out from the time. A killed prune's
// notice thus ends with its slot of time.
//
// A prune posts its notice, gives the pushes that have missed it a moment to
// write their tags, and only then reads the tags and deletes. A push waits out
// any notice, puts back what it finds deleted, and writes its tag at once.
// Since it may have been slower than that moment, it looks once more afterwards
// (see guard.go): by then any prune has either finished or seen the tag.

const (
	noticeSlot         = 20 * time.Second
	artifactTypeNotice = "application/vnd.sbxkit.prune.v1"
)

func slotAt(t time.Time) int64 { return t.Unix() / int64(noticeSlot/time.Second) }

func noticeFor(slot int64) backend.Manifest {
	empty := ocispec.DescriptorEmptyJSON
	empty.Data = nil
	m := ocispec.Manifest{
		MediaType: ocispec.MediaTypeImageManifest, ArtifactType: artifactTypeNotice, Config: empty, Layers: []ocispec.Descriptor{empty},
		Annotations: map[string]string{"io.sbxkit.slot": strconv.FormatInt(slot, 10)},
	}
	m.SchemaVersion = 2
	notice, _ := encodeManifest(m) // it is small, and plain JSON
	return notice
}

// noticeLead is how long a prune waits between its notice and its first deletion.
func (r *repository) noticeLead() time.Duration { return min(30*r.opts.RetryDelay, 3*time.Second) }

// awaitPrunes returns when no prune has a notice up.
func (r *repository) awaitPrunes(ctx context.Context) error {
	for waits := 1; ; waits++ {
		posted, err := r.current(ctx, string(noticeFor(slotAt(r.oci().Now())).Digest))
		if posted.Digest == "" {
			return unlessRefused(err)
		}
		if waits == 1 {
			r.log.Info(fmt.Sprintf("waiting for a prune of %s to finish", r.ref.Repository()))
		}
		if err := pace.Sleep(ctx, r.delay(2)); err != nil {
			return err
		}
	}
}

// notice is one that we post.
type notice struct {
	repo   *repository
	posted map[int64]bool // by slot; nil until the first hold
	// unable says that the registry will not take a notice, or not delete it again.
	unable bool
}

// hold returns once the notice has been up for long enough to delete under it.
func (n *notice) hold(ctx context.Context) error {
	if n.posted == nil {
		n.posted = map[int64]bool{}
		err := n.repo.tryDeleting(ctx)
		if n.unable = isRefusal(err); unlessRefused(err) != nil {
			return err
		}
	}
	// Another prune that ends takes the notice down, so it is checked each time.
	for tries := 0; tries < 8 && !n.unable; tries++ {
		wasUp, err := n.post(ctx)
		switch {
		case isRefusal(err):
			n.unable = true
			n.repo.log.Warn(fmt.Sprintf("%v; pushes will not know of this prune, so do not run one beside it", err))
		case err != nil || wasUp:
			return err
		default:
			if err := pace.Sleep(ctx, n.repo.noticeLead()); err != nil {
				return err
			}
		}
	}
	return nil
}

// post covers the present and the near future, and reports whether the present was covered.
func (n *notice) post(ctx context.Context) (wasUp bool, err error) {
	r, now := n.repo, n.repo.oci().Now()
	wasUp = true
	for slot := slotAt(now.Add(-clockSlack)); slot <= slotAt(now.Add(noticeSlot*3/4)); slot++ {
		m := noticeFor(slot)
		if n.posted[slot] {
			if up, err := r.current(ctx, string(m.Digest)); err != nil {
				return false, err
			} else if up.Digest != "" {
				continue
			}
		} else if len(n.posted) == 0 {
			if err := r.putBytes(ctx, ocispec.DescriptorEmptyJSON.Data); err != nil {
				return false, err
			}
		}
		n.posted[slot], wasUp = true, wasUp && slot > slotAt(now.Add(clockSlack))
		if err := r.putManifest(ctx, m); err != nil {
			return false, err
		}
	}
	return wasUp, nil
}

// release takes the notice down, even after ctx has ended. Should that fail, it lapses.
func (n *notice) release(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	for slot := range n.posted {
		if err := n.repo.deleteDigest(ctx, noticeFor(slot).Digest); err != nil {
			n.repo.log.Warn(fmt.Sprintf("%v; pushes may wait for up to %v", err, 2*noticeSlot))
			return
		}
	}
}

// tryDeleting asks whether we may delete, by deleting a manifest that does not exist.
func (r *repository) tryDeleting(ctx context.Context) error {
	return r.retry(ctx, "deleting a manifest", func() error {
		return r.oci().DeleteManifest(ctx, digest.FromString("no manifest has this digest"))
	})
}

// isRefusal reports whether err is a store's lasting answer.
func isRefusal(err error) bool {
	return (httpx.Status(err) != 0 || errors.Is(err, ErrDenied)) && !errors.Is(err, ErrTemporary)
}

func unlessRefused(err error) error {
	if isRefusal(err) {
		return nil
	}
	return err
}
