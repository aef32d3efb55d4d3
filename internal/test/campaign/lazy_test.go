package campaign

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/sbxkit/sbxkit/internal/node/cache"
	"github.com/sbxkit/sbxkit/internal/node/lazyfs"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

var errWrongByte = errors.New("a lazy start was served a wrong byte")

// startLazily reads all that a guest could. A read may fail, but must not lie.
func (j job) startLazily(ctx context.Context) error {
	ctx, cancel := j.bound(ctx)
	defer cancel()
	lease, err := j.cache().Acquire(ctx, j.Store, cache.Options{Refresh: true, Lazy: true, NoFill: j.NoFill})
	if err != nil {
		return err
	}
	defer lease.Close()
	for _, name := range snapshotfmt.FileNames() {
		got, err := os.ReadFile(lease.Bundle.Path(name)) // with an error, what came before it
		want, unread := os.ReadFile(j.Original.Path(name))
		if !bytes.HasPrefix(want, got) || err == nil && len(got) < len(want) {
			return errors.Join(fmt.Errorf("%w in %s", errWrongByte, name), unread)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// runLazyStarts starts the world's template, each time on a new host: a page
// server outlives its job, and cannot mount on the small disk.
func (w *world) runLazyStarts(schedules int) {
	if w.place.Proxy == nil || lazyfs.Available() != nil {
		return
	}
	for n := range schedules {
		j := w.base
		j.Kind, j.Home, j.NoFill = lazy, filepath.Join(w.t.TempDir(), "home"), w.random.IntN(2) == 0
		j.Original = w.template(w.tagged).Bundle
		trouble := pick(w.random, network, network, killed)
		err := w.runInTrouble(j, trouble)
		if w.record(j, n, trouble, err); errors.Is(err, errWrongByte) {
			w.t.Fatal(err)
		}
		w.awaitServer(j)
		fatal.If(w.t, j.run(w.t.Context()))
		w.awaitServer(j)
		lease, err := j.cache().Acquire(w.t.Context(), j.Store, cache.Options{})
		fatal.If(w.t, err)
		w.requireRight(lease)
	}
}

func (w *world) awaitServer(j job) {
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(10 * time.Millisecond) {
		mounts, err := os.ReadFile("/proc/self/mountinfo")
		fatal.If(w.t, err)
		cached, err := j.cache().List()
		fatal.If(w.t, err)
		if !bytes.Contains(mounts, []byte(j.Home)) && (len(cached) == 0 || !cached[0].InUse) {
			return
		}
		if time.Now().After(deadline) {
			w.t.Fatal("the page server outlived its last reader")
		}
	}
}
