package registry

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/base/pace"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// Pushes and prunes keep out of each other's way by writing before they read.
//
// A push writes a lease on the blobs that it needs, then reads the prunes'
// notices and waits out any that dooms one of them. Only then does it look for
// what is missing. A prune writes a notice of the blobs that it means to
// delete, then reads the leases and after them the tags, and spares whatever
// they need. However the two interleave, one of them sees the other.

const (
	leaseVersion = 1
	// pushLeaseTTL is also how long the uploads of a killed push are sure to
	// wait for its retry.
	pushLeaseTTL = 15 * time.Minute
)

// leaseRecord is a lease or a notice, as stored.
type leaseRecord struct {
	Version int             `json:"version"`
	TTL     time.Duration   `json:"ttlNanos"`
	Digests []digest.Digest `json:"digests"`
}

// lease is one that we hold. In a registry, which has no place for them, it
// does nothing.
type lease struct {
	repo  *repository
	store backend.Sweepable
	kind  string
	ttl   time.Duration
	stop  func()

	mu      sync.Mutex
	digests digestSet
	// records are by id. Each addition is a new one, since R2 and GCS take only
	// one write a second to a key.
	records map[string][]byte
	renewed time.Time // no record is older
	lapsed  bool
}

func (r *repository) newLease(ctx context.Context, kind string, ttl time.Duration) *lease {
	l := &lease{repo: r, kind: kind, ttl: ttl, digests: digestSet{}, records: map[string][]byte{}, renewed: time.Now()}
	l.store, _ = r.backend.(backend.Sweepable)
	ctx, cancel := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for pace.Sleep(ctx, ttl/5) == nil {
			if err := l.renew(ctx); err != nil && ctx.Err() == nil {
				r.log.Warn(err.Error())
			}
		}
	})
	l.stop = func() { cancel(); renewing.Wait() }
	return l
}

// add puts digests under the lease.
func (l *lease) add(ctx context.Context, digests []digest.Digest) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	digests = slices.DeleteFunc(slices.Clone(digests), func(d digest.Digest) bool { return !l.digests.add(d) })
	if l.store == nil || len(digests) == 0 {
		return nil
	}
	data, err := json.Marshal(leaseRecord{Version: leaseVersion, TTL: l.ttl, Digests: digests})
	if err != nil {
		return err
	}
	id := l.kind + rand.Text()
	l.records[id] = data
	return l.put(ctx, id)
}

func (l *lease) renew(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	began := time.Now()
	for id := range l.records {
		if err := l.put(ctx, id); err != nil {
			return err
		}
	}
	l.lapsed = l.lapsed || time.Since(l.renewed) > l.ttl
	l.renewed = began
	return nil
}

func (l *lease) put(ctx context.Context, id string) error {
	return l.repo.retry(ctx, "writing a lease", func() error { return l.store.PutLease(ctx, id, l.records[id]) })
}

// holdsFor reports whether the lease has never lapsed, and will last d longer.
func (l *lease) holdsFor(d time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !l.lapsed && time.Since(l.renewed)+d < l.ttl
}

// protect returns once no prune can delete digests, until release.
func (l *lease) protect(ctx context.Context, digests ...digest.Digest) error {
	if err := l.add(ctx, digests); err != nil || l.store == nil {
		return err
	}
	for waits := 1; ; waits++ {
		doomed, _, err := l.repo.leased(ctx, backend.PruneLease)
		if err != nil || !slices.ContainsFunc(digests, func(d digest.Digest) bool { return doomed[d] }) {
			return err
		}
		if waits == 1 {
			l.repo.log.Info(fmt.Sprintf("waiting for a prune of %s to finish", l.repo.ref.Repository()))
		}
		if err := pace.Sleep(ctx, l.repo.delay(min(waits, 5))); err != nil {
			return err
		}
	}
}

// release ends the lease, even after ctx has. Should that fail, it expires.
func (l *lease) release(ctx context.Context) {
	l.stop()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	for id := range l.records {
		if err := l.repo.deleteLease(ctx, id); err != nil && !errors.Is(err, ErrDenied) {
			l.repo.log.Warn(fmt.Sprintf("%v; it expires in %v", err, l.ttl))
		}
	}
}

func (r *repository) deleteLease(ctx context.Context, id string) error {
	return r.retry(ctx, "ending a lease", func() error { return r.backend.(backend.Sweepable).DeleteLease(ctx, id) })
}

func (r *repository) deleteExpiredLeases(ctx context.Context) error {
	_, expired, err := r.leased(ctx, "")
	for _, id := range expired {
		err = errors.Join(err, r.deleteLease(ctx, id))
	}
	return err
}

// leased returns the digests in the live leases of a kind, and the ids of the
// expired ones.
func (r *repository) leased(ctx context.Context, kind string) (digests digestSet, expired []string, err error) {
	store, ok := r.backend.(backend.Sweepable)
	if !ok {
		return digestSet{}, nil, nil
	}
	leases, err := ask(ctx, r, "reading leases", func(ctx context.Context) ([]backend.Lease, error) { return store.Leases(ctx, kind) })
	digests = digestSet{}
	for _, lease := range leases {
		var record leaseRecord
		readable := json.Unmarshal(lease.Data, &record) == nil && record.Version == leaseVersion
		switch {
		case !readable && lease.Age > pushLeaseTTL || readable && lease.Age > record.TTL+clockSlack:
			expired = append(expired, lease.ID)
		case !readable:
			return nil, nil, backend.Temporary(fmt.Errorf(
				"lease %s in %s is damaged, or from a later release: upgrade sbxkit, or wait for it to expire", lease.ID, r.ref.Repository()))
		default:
			for _, d := range record.Digests {
				digests.add(d)
			}
		}
	}
	return digests, expired, err
}
