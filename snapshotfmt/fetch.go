package snapshotfmt

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sort"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	mostRequests = 32
	// missSize is how much a miss reads. What follows a page in its pack is
	// often needed next, and a round trip costs as much as megabytes do.
	missSize = 512 << 10
	// missReach is how far a miss reads on either side during a Fill, which
	// would download those bytes in any case.
	missReach = 2 << 20
	// localRunFrames are copied from seeds at a time.
	localRunFrames = 64
)

var (
	fillShape       = runShape{gap: 128 << 10, size: 16 << 20}
	backgroundShape = runShape{gap: 128 << 10, size: 4 << 20}
)

// transfer is a frame on its way. err is set before finished is closed.
type transfer struct {
	finished chan struct{}
	err      error
}

// Fetch returns once the given bytes of the named file have been written.
func (u *Unpacker) Fetch(ctx context.Context, name string, offset, length int64) error {
	file := fileID(name)
	if file < 0 || offset < 0 || length < 0 || offset > maxFileSize {
		return fmt.Errorf("a template has no %d bytes at %d in %q", length, offset, name)
	}
	if u.have[file] || length == 0 {
		return nil
	}
	var frames []int
	for i := range u.ix.pieces(file, offset/PageSize, pagesIn(offset+min(length, maxFileSize))) {
		frames = append(frames, i)
	}
	slices.Sort(frames)
	return u.fetchNow(ctx, slices.Compact(frames))
}

// FetchHot returns once the vmstate, the scratch disk and the hot set have been
// written. It reads the urgent part in a few large requests, and any more as Fill would.
func (u *Unpacker) FetchHot(ctx context.Context) error {
	var frames []int
	for i, hot := range u.urgentFrames() {
		if hot {
			frames = append(frames, i)
		}
	}
	if err := u.fetchNow(ctx, frames); err != nil {
		return err
	}
	hot := u.ix.hotFrames()
	return u.fill(ctx, func(frame int) bool { return hot[frame] })
}

func (u *Unpacker) urgentFrames() []bool { return u.ix.framesWith(u.ix.hot.Urgent(u.template.Config)) }

func (u *Unpacker) fetchNow(ctx context.Context, frames []int) error {
	u.mu.Lock()
	frames = slices.DeleteFunc(frames, func(i int) bool { return u.done[i] })
	if len(frames) == 0 {
		u.mu.Unlock()
		return nil
	}
	u.urgent.Add(1)
	defer u.urgent.Add(-1)
	transfers, err := u.launch(frames, u.runAround)
	u.mu.Unlock()
	if err != nil {
		return err
	}
	return await(ctx, transfers)
}

// runAround chooses what to read along with a frame that is needed now.
func (u *Unpacker) runAround(frame int) run {
	r := run{frame, frame + 1}
	if !u.isRemote[frame] {
		return r
	}
	if i := sort.Search(len(u.hotRuns), func(i int) bool { return u.hotRuns[i].end > frame }); i < len(u.hotRuns) && u.hotRuns[i].first <= frame {
		return u.hotRuns[i]
	}
	before, size := int64(0), int64(missSize)
	if u.filling.Load() > 0 {
		before, size = missReach, 2*missReach
	}
	pack := u.ix.packs[u.ix.frames[frame].pack]
	unclaimed := func(i int) bool { return pack.first <= i && i < pack.end && u.mustDownload(i) && u.transfers[i] == nil }
	for unclaimed(r.first-1) && u.ix.runSize(run{r.first - 1, frame}) <= before {
		r.first--
	}
	for unclaimed(r.end) && u.ix.runSize(run{r.first, r.end + 1}) <= size {
		r.end++
	}
	return r
}

// Fill returns once the files are whole.
func (u *Unpacker) Fill(ctx context.Context) error {
	u.filling.Add(1)
	defer u.filling.Add(-1)
	return u.fill(ctx, func(int) bool { return true })
}

func (u *Unpacker) fill(ctx context.Context, wanted func(frame int) bool) error {
	shape, workers := fillShape, min(max(6, 2*runtime.GOMAXPROCS(0)), mostRequests/2)
	if u.opts.Background {
		shape, workers = backgroundShape, 2
	}
	u.mu.Lock()
	err := u.readJournal()
	runs := append(u.ix.runs(shape, func(i int) bool { return wanted(i) && u.mustDownload(i) }), u.localRuns(wanted)...)
	u.mu.Unlock()
	if err != nil {
		return err
	}
	// After an error no run starts, but those under way finish, so that a retry
	// does not inherit their failures.
	group, failed := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	for _, r := range runs {
		group.Go(func() error {
			if err := u.yield(failed); err != nil {
				return err
			}
			return u.fillRun(ctx, r)
		})
	}
	return group.Wait()
}

func (u *Unpacker) localRuns(wanted func(frame int) bool) []run {
	var runs []run
	for i := range u.ix.frames {
		if u.done[i] || u.isRemote[i] || !wanted(i) {
			continue
		}
		if n := len(runs) - 1; n >= 0 && i-runs[n].first < localRunFrames {
			runs[n].end = i + 1
		} else {
			runs = append(runs, run{i, i + 1})
		}
	}
	return runs
}

func (u *Unpacker) yield(ctx context.Context) error {
	for u.opts.Background && u.urgent.Load() > 0 && ctx.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
	return ctx.Err()
}

func (u *Unpacker) fillRun(ctx context.Context, r run) error {
	var frames []int
	for i := r.first; i < r.end; i++ {
		if u.isRemote[i] == u.isRemote[r.first] {
			frames = append(frames, i)
		}
	}
	u.mu.Lock()
	transfers, err := u.launch(frames, func(int) run { return r })
	u.mu.Unlock()
	if err != nil {
		return err
	}
	return await(ctx, transfers)
}

// launch returns the transfers of those frames that are not done, and starts the
// ones that are missing, each with the rest of its run. The caller holds mu.
func (u *Unpacker) launch(frames []int, runOf func(frame int) run) ([]*transfer, error) {
	if err := errors.Join(u.ctx.Err(), u.readJournal()); err != nil {
		return nil, err
	}
	var transfers []*transfer
	for _, frame := range frames {
		if u.done[frame] {
			continue
		}
		if u.transfers[frame] == nil {
			var claimed []int
			for r := runOf(frame); r.first < r.end; r.first++ {
				if i := r.first; !u.done[i] && u.transfers[i] == nil && u.isRemote[i] == u.isRemote[frame] {
					u.transfers[i] = &transfer{finished: make(chan struct{})}
					claimed = append(claimed, i)
				}
			}
			u.enqueue(claimed)
		}
		transfers = append(transfers, u.transfers[frame])
	}
	return transfers, nil
}

func await(ctx context.Context, transfers []*transfer) error {
	for _, f := range transfers {
		if _, err := receive(ctx, f.finished); err != nil {
			return err
		}
		if f.err != nil {
			return f.err
		}
	}
	return nil
}

// finish ends a frame's transfer. After an error, a later call may try it again.
func (u *Unpacker) finish(frame int, err error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	f := u.transfers[frame]
	u.transfers[frame], f.err = nil, err
	if err == nil {
		u.done[frame] = true
	}
	if err == nil && u.isRemote[frame] {
		u.downloaded += int64(u.ix.frames[frame].size)
		if u.opts.Progress != nil {
			u.opts.Progress(u.downloaded, u.total)
		}
	}
	close(f.finished)
}

func (u *Unpacker) mustDownload(frame int) bool { return u.isRemote[frame] && !u.done[frame] }

// readJournal learns what earlier or concurrent processes have written.
func (u *Unpacker) readJournal() error {
	if u.opts.Journal == nil {
		return nil
	}
	marks := make([]byte, len(u.done))
	n, err := u.opts.Journal.ReadAt(marks, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return fmt.Errorf("reading the journal: %w", err)
	}
	for i, mark := range marks[:n] {
		u.done[i] = u.done[i] || mark == 1
	}
	return nil
}
