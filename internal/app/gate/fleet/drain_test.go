package fleet

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/sandbox"
)

const withRules = `{"timeout": 7200, "metadata": {"owner": "a-private-name"},
	"network": {"denyOut": ["10.0.0.0/8"], "rules": {"api.test": [{"transform": {"headers": {"X-Token": "a-private-value"}}}]}}}`

func TestADrainLosesNothing(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	running := f.create(withRules)
	before := a.machine.all()[0]
	paused, doomed := f.create(""), f.create("")
	f.write(running, "work")
	f.want(http.StatusNoContent, "POST "+paused.path()+"/pause", "")
	ends := decode[box](f.want(http.StatusOK, "GET "+running.path(), "")).EndAt
	b := r.node("b")
	a.stop()
	a.kill()

	equal(t, "left on the drained node", len(a.machine.all()), 0)
	equal(t, "the list", f.states(), "paused running running")
	equal(t, "its deadline", decode[box](f.want(http.StatusOK, "GET "+running.path(), "")).EndAt, ends)
	status, _ := f.file(paused, http.MethodGet, nil)
	equal(t, "a read from one that its tenant paused", status, http.StatusBadGateway)
	status, _ = f.file(box{SandboxID: running.SandboxID, EnvdAccessToken: "wrong"}, http.MethodGet, nil)
	equal(t, "a read with the wrong token", status, http.StatusBadGateway)
	stranger := *f
	stranger.key = fatal.Must(r.keys.Add("stranger", fatal.Must(r.keys.Authenticate(r.key)).Limits))
	stranger.want(http.StatusNotFound, "DELETE "+running.path(), "")
	equal(t, "another tenant's list", stranger.states(), "")
	equal(t, "holders, after calls that resume nothing", r.holders(), "store store store")
	fatal.Must(0, filepath.WalkDir(r.store, func(path string, _ fs.DirEntry, err error) error {
		data, _ := os.ReadFile(path)
		for _, secret := range []string{running.SandboxID, running.EnvdAccessToken, "a-private"} {
			if bytes.Contains(data, []byte(secret)) || strings.Contains(path, secret) {
				t.Errorf("%s tells %s", path, secret)
			}
		}
		return err
	}))

	f.wantDisk(running, "work")
	after := b.machine.all()[0]
	equal(t, "what it has", []any{after.info.ID, after.info.Allow, after.inject, after.authorities}, []any{before.info.ID, before.info.Allow, before.inject, before.authorities})
	f.want(http.StatusCreated, "POST "+paused.path()+"/connect", "")
	f.want(http.StatusNoContent, "DELETE "+doomed.path(), "")
	f.want(http.StatusNotFound, "GET "+doomed.path(), "")
	equal(t, "holders", r.holders(), "b b")

	f.write(running, " and more")
	a.start()
	b.stop()
	f.wantDisk(running, "work and more")
	f.want(http.StatusNoContent, "DELETE "+running.path(), "")
	f.want(http.StatusNoContent, "DELETE "+paused.path(), "")
	fatal.Must(0, a.Settle(t.Context()))
	equal(t, "records that are left", r.holders(), "")
	equal(t, "tenures that are left", len(a.ledger.ids())+len(b.ledger.ids()), 0)
	for _, index := range fatal.Must(filepath.Glob(r.store + "/*/index.json")) {
		equal(t, "sealed records that are left", bytes.Count(fatal.Must(os.ReadFile(index)), []byte(sealedSuffix)), 0)
	}
}

func TestCallsFollowASandboxThatMoves(t *testing.T) {
	r := newRig(t)
	a, fronts := r.node("a"), []*testFront{r.front(), r.front()}
	b := fronts[0].create("")
	r.node("b")
	r.node("c")
	// Writes begin when the sandbox is half gone, and again when it lies in the store.
	var writing sync.WaitGroup
	long := strings.Repeat("x", 2*maxKeyless)
	write := func() {
		for _, f := range fronts {
			for _, body := range []io.Reader{strings.NewReader("x"), strings.NewReader(long), io.MultiReader(strings.NewReader("x"))} {
				writing.Go(func() {
					if status, answer := f.file(b, http.MethodPost, body); status != http.StatusOK {
						t.Errorf("%d: %s", status, answer)
					}
				})
			}
		}
	}
	a.swaps.set(func(_ cluster.Entry[cluster.Moved], swap func() error) error { write(); return swap() })
	a.stop()
	write()
	writing.Wait()
	fronts[0].wantDisk(b, strings.Repeat("x", 3*len(fronts)*(len(long)+2)))
}

func TestOneOfTwoResumesWins(t *testing.T) {
	r := newRig(t)
	a, first, second := r.node("a"), r.front(), r.front()
	box := first.create("")
	b, c := r.node("b"), r.node("c")
	a.stop()
	first.members.Suspect("c")
	second.members.Suspect("b")
	// The other resume comes between this one's look at the record and its swap.
	b.swaps.set(func(_ cluster.Entry[cluster.Moved], swap func() error) error {
		second.write(box, "second ")
		return swap()
	})
	first.write(box, "first")
	first.wantDisk(box, "second first")
	equal(t, "sandboxes on the loser and the winner", []int{len(b.machine.all()), len(c.machine.all())}, []int{0, 1})
}

// unanswered are the things that can become of a swap whose answer is lost. late is made after the test's next step.
var unanswered = map[string]func(swap func() error) (late func() error){
	"made": func(swap func() error) func() error {
		err := swap()
		return func() error { return err }
	},
	"never": func(func() error) func() error { return func() error { return nil } },
	"late":  func(swap func() error) func() error { return swap },
}

func TestANodeIsCutOffAsItGivesASandboxUp(t *testing.T) {
	for name, fate := range unanswered {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			a, f := r.node("a"), r.front()
			box := f.create("")
			f.write(box, "old")
			b := r.node("b")
			var late func() error
			a.swaps.set(func(e cluster.Entry[cluster.Moved], swap func() error) error {
				if e.Value.Node != "" {
					return swap()
				} else if late == nil {
					late = fate(swap)
					r.SetDown(true)
				}
				return errkind.ErrTemporary
			})
			a.stop()
			a.kill()
			r.SetDown(false)
			a.start()
			if name == "made" {
				f.want(http.StatusNoContent, "DELETE "+box.path(), "")
				fatal.Must(0, a.Settle(t.Context()))
				f.want(http.StatusNotFound, "GET "+box.path(), "")
				equal(t, "sandboxes and records", []any{len(a.machine.all()), r.holders()}, []any{0, ""})
				return
			}
			f.want(http.StatusServiceUnavailable, "POST "+box.path()+"/connect", "")
			fatal.Must(0, a.Settle(t.Context()))
			f.write(box, " new")
			_ = late() // which finds the record changed
			f.wantDisk(box, "old new")
			equal(t, "copies", len(a.machine.all())+len(b.machine.all()), 1)
		})
	}
}

func TestANodeIsCutOffAsItTakesASandbox(t *testing.T) {
	for name, fate := range unanswered {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			a, f := r.node("a"), r.front()
			box := f.create("")
			f.write(box, "work")
			b := r.node("b")
			a.stop()
			var late func() error
			b.swaps.set(func(_ cluster.Entry[cluster.Moved], swap func() error) error {
				if late == nil {
					late = fate(swap)
				}
				return errkind.ErrTemporary
			})
			if status, _ := f.file(box, http.MethodGet, nil); status == http.StatusOK || status == http.StatusBadGateway {
				t.Errorf("a call got %d, though the sandbox neither runs nor has ended", status)
			}
			b.kill()
			b.start()
			fatal.Must(0, b.Settle(t.Context()))
			_ = late() // which finds the record changed
			equal(t, "its holder", r.holders(), "store")
			f.wantDisk(box, "work")
		})
	}
}

func TestANodeThatIsCutOffKeepsItsSandbox(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	box := f.create("")
	b := r.node("b")
	a.stop()
	f.write(box, "work")
	c := r.node("c")
	b.kill()
	f.want(http.StatusServiceUnavailable, "POST "+box.path()+"/connect", "")
	b.start()
	fatal.Must(0, b.Settle(t.Context()))
	f.wantDisk(box, "work")
	equal(t, "sandboxes on the other node", len(c.machine.all()), 0)
}

func TestAResumeThatFailsGoesToAnotherNode(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	box := f.create("")
	b := r.node("b")
	b.machine.edit(func() { b.machine.refusal = errNoRoom })
	a.stop()
	f.want(http.StatusTooManyRequests, "POST "+box.path()+"/connect", "")
	equal(t, "its holder", r.holders(), "store")
	r.node("c")
	f.want(http.StatusOK, "POST "+box.path()+"/connect", "")
	equal(t, "its holder", r.holders(), "c")
}

func TestWhatCannotMoveIsPausedOnItsDisk(t *testing.T) {
	for why, arrange := range map[string]func(*rig, *testNode, *testFront, box){
		"no other node fits": func(*rig, *testNode, *testFront, box) {},
		"injected header":    func(r *rig, _ *testNode, f *testFront, b box) { r.node("b"); f.write(b, "a-private-value") },
		"the store is down": func(r *rig, a *testNode, _ *testFront, _ box) {
			r.node("b")
			a.machine.pushFault = errors.New("the store is down")
		},
		"--drain-timeout": func(r *rig, a *testNode, _ *testFront, _ box) { r.node("b"); a.DrainTimeout = 0 },
	} {
		t.Run(why, func(t *testing.T) {
			r := newRig(t)
			a, f := r.node("a"), r.front()
			box := f.create(withRules)
			arrange(r, a, f, box)
			a.stop()
			left := a.machine.all()
			if events := r.Events(); len(left) != 1 || len(events) != 1 || !strings.Contains(events[0].Message, why) || !strings.Contains(events[0].Message, left[0].info.ID) {
				t.Fatalf("the node has %v, and reported %v", left, events)
			}
			equal(t, "its state", left[0].info.State, sandbox.StatePaused)
			f.want(http.StatusServiceUnavailable, "POST "+box.path()+"/connect", "")
			a.kill()
			f.want(http.StatusServiceUnavailable, "GET "+box.path(), "")
			a.start()
			f.wantDisk(box, left[0].disk)
		})
	}
}

func TestACordonDrains(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	mover, stayer := f.create(""), f.create(withRules)
	f.write(stayer, "a-private-value")
	b := r.node("b")
	gone := make(chan struct{})
	a.swaps.set(func(e cluster.Entry[cluster.Moved], swap func() error) error {
		if len(r.Events()) == 0 {
			t.Error("a sandbox moves before the one that cannot was reported")
		}
		if e.Value.Node == "" {
			defer close(gone)
		}
		return swap()
	})
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { a.Run(t.Context()) })
	fatal.Must(r.Machines.Swap(t.Context(), cluster.Entry[cluster.Machine]{Name: "a", Value: cluster.Machine{Cordoned: true}}))
	<-gone
	f.wantDisk(mover, "")
	f.wantDisk(stayer, "a-private-value")
	f.create("")
	equal(t, "sandboxes on the other node", len(b.machine.all()), 2)
}

func TestAStoredSandboxKeepsItsDeadline(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	ending, pausing := f.create(""), f.create(`{"timeout": 7200, "autoPause": true}`)
	r.node("b")
	a.stop()
	for _, e := range fatal.Must(r.Moved.ReadAll(t.Context(), "")) {
		s := fatal.Must(a.vault.get(t.Context(), e.Value.Ref))
		if s.Record.Until = time.Unix(1, 0); !e.Value.Ends.IsZero() {
			e.Value.Ends = s.Record.Until
		}
		fatal.Must(0, a.vault.put(t.Context(), e.Value.Ref, s))
		fatal.Must(r.Moved.Swap(t.Context(), e))
	}
	equal(t, "the list", f.states(), "paused")
	fatal.Must(0, f.sweep(t.Context()))
	equal(t, "records", r.holders(), "store")
	f.want(http.StatusNotFound, "GET "+ending.path(), "")
	equal(t, "the other's state", decode[box](f.want(http.StatusOK, "GET "+pausing.path(), "")).State, "paused")
	fatal.Must(0, r.keys.Remove("test"))
	fatal.Must(0, f.sweep(t.Context()))
	equal(t, "records of a removed key", r.holders(), "")
}

func TestASealedRecordServesOnlyWhereItWasPut(t *testing.T) {
	r := newRig(t)
	a := r.node("a")
	ref, other := "file://"+r.store+"/paused:one", "file://"+r.store+"/paused:two"
	fatal.Must(0, a.vault.put(t.Context(), ref, sealed{Ref: "snapshot"}))
	equal(t, "the record", fatal.Must(a.vault.get(t.Context(), ref)).Ref, "snapshot")
	store, _, err := a.vault.open(t.Context(), ref)
	fatal.Must(0, err)
	fatal.Must(0, store.PutManifest(t.Context(), "two"+sealedSuffix, fatal.Must(store.ReadManifest(t.Context(), "one"+sealedSuffix))))
	_, moved := a.vault.get(t.Context(), other)
	_, otherKey := fatal.Must(openVault("", filepath.Join(r.secrets[cluster.GatewayName], cluster.SealFile), a.Registry)).get(t.Context(), ref)
	for _, err := range []error{moved, otherKey} {
		if err == nil || !strings.Contains(err.Error(), "was changed, or sealed with another") {
			t.Errorf("got %v", err)
		}
	}
}

func TestASandboxServesUntilItsTurnInAStop(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	// This one's report comes after the other was paused for a look, and before it moves.
	leaver, stayer := f.create(withRules), f.create(withRules)
	f.write(stayer, "a-private-value")
	r.node("b")
	announce := a.Membership.Announce
	a.Membership.Announce = func(ctx context.Context, e cluster.Event) error {
		f.write(leaver, "work")
		return announce(ctx, e)
	}
	a.stop()
	f.wantDisk(leaver, "work")
	equal(t, "drained, with one left", fatal.Must(r.Members.Read(t.Context(), "a")).Value.Drained, false)
	f.want(http.StatusNoContent, "DELETE "+stayer.path(), "")
	fatal.Must(0, a.Membership.Publish(t.Context()))
	equal(t, "drained", fatal.Must(r.Members.Read(t.Context(), "a")).Value.Drained, true)
}

func TestANodeThatCannotOpenIsNotTakenForEmpty(t *testing.T) {
	r := newRig(t)
	a, f := r.node("a"), r.front()
	box := f.create("")
	a.kill()
	r.node("b")
	fatal.Must(cluster.Join(t.Context(), r.Cluster, "a", func(m *cluster.Member) { m.Address, m.Draining = "127.0.0.1:1", true }))
	f.want(http.StatusServiceUnavailable, "GET "+box.path(), "")
}
