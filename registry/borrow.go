package registry

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/registry/internal/dirstore"
)

// A delta build inherits packs that it never downloads. The local store
// borrows those: it notes which repository has each, and reads it from there.

// lenders caches the repositories that the local store borrows from.
type lenders struct {
	mu    sync.Mutex
	repos map[string]*repository
}

// local returns the backend of a local store, else nil. Only the local store
// borrows: a shared directory must not send its readers elsewhere.
func (r *repository) local() *dirstore.Store {
	if !r.ref.IsLocal() {
		return nil
	}
	return r.backend.(*dirstore.Store)
}

// holder is the repository to read a blob from: r, unless it is borrowed.
func (r *repository) holder(ctx context.Context, d digest.Digest) *repository {
	local := r.local()
	if local == nil {
		return r
	}
	if _, err := local.StatBlob(ctx, d); !errors.Is(err, ErrNotFound) {
		return r
	}
	if lender := r.lenders.open(local.Lender(d), r.opts); lender != nil {
		return lender
	}
	return r
}

func (l *lenders) open(name string, opts Options) *repository {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.repos == nil {
		l.repos = map[string]*repository{}
	}
	if ref, err := ParseRef(name); err == nil && !ref.IsLocal() && l.repos[name] == nil {
		opts.WillPush = false
		l.repos[name], _ = openRepository(ref, opts)
	}
	return l.repos[name]
}

func (r *repository) explainLender(holder *repository, err error) error {
	if holder == r || !errors.Is(err, ErrNotFound) {
		return err
	}
	return fmt.Errorf("%w; local template %s inherited that blob and never downloaded it: build it again with --no-base",
		err, r.ref.Name())
}
