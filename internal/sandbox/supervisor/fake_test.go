package supervisor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/procuse"
	"github.com/sbxkit/sbxkit/internal/base/sparse"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/sandbox/control"
	"github.com/sbxkit/sbxkit/internal/sandbox/state"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/internal/vm/machine"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// fakeVM is a guest whose agent says yes to every request, unless a test says otherwise.
type fakeVM struct {
	console printable.Tail
	ended   chan struct{}
	end     func()

	mu       sync.Mutex
	requests []string
	// behaviour replaces the answer to an operation, or to "connect" or "attach".
	behaviour map[string]func(context.Context) error
	killedAt  time.Time
	oom       bool
}

func (v *fakeVM) on(what string, do func(context.Context) error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.behaviour[what] = do
}

// hold keeps an operation waiting until the result is called.
func (v *fakeVM) hold(what string) (release func()) {
	released := make(chan struct{})
	v.on(what, func(ctx context.Context) error {
		select {
		case <-released:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
	return func() { close(released); synctest.Wait() }
}

// hang is a guest that neither reads nor answers, whatever the context says.
func (v *fakeVM) hang(context.Context) error { <-v.ended; return wire.ErrClosed }

func refuse(context.Context) error { return errors.New("the guest says no") }

func (v *fakeVM) do(ctx context.Context, what string) error {
	v.mu.Lock()
	v.requests = append(v.requests, what)
	do := v.behaviour[what]
	v.mu.Unlock()
	if do == nil {
		return nil
	}
	return do(ctx)
}

func (v *fakeVM) history() string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return strings.Join(v.requests, " ")
}

type cannedStream struct{ io.Reader }

func (cannedStream) Write(p []byte) (int, error) { return len(p), nil }
func (cannedStream) Close() error                { return nil }
func (cannedStream) CloseWrite() error           { return nil }

func (v *fakeVM) Open(ctx context.Context, request []byte) (wire.Conn, error) {
	op, _ := wire.SplitRequest(request)
	if op == wire.OpSealed {
		return nil, syscall.ENOSYS // as the first release's agent says
	}
	if err := v.do(ctx, op.String()); err != nil {
		return nil, err
	}
	var done bytes.Buffer
	return cannedStream{&done}, wire.NewMessages(&done).Send(wire.KindDone, nil)
}

func (v *fakeVM) Connect(ctx context.Context) error             { return v.do(ctx, "connect") }
func (v *fakeVM) Attach(ctx context.Context, _, _ string) error { return v.do(ctx, "attach") }
func (v *fakeVM) ServeNetwork(egress.Config) error              { return nil }
func (v *fakeVM) Wait() error                                   { return v.hang(context.Background()) }
func (v *fakeVM) Console() *printable.Tail                      { return &v.console }
func (v *fakeVM) Explain(err error) error                       { return err }
func (v *fakeVM) OutOfMemory() bool                             { return v.oom }

func (v *fakeVM) Use() (procuse.Use, error) { return procuse.Use{}, nil }

func (v *fakeVM) Describe(p snapshotfmt.Platform) (snapshotfmt.Platform, error) { return p, nil }

func (v *fakeVM) Freeze(ctx context.Context) (frozenMachine, error) { return v, v.do(ctx, "freeze") }
func (v *fakeVM) Thaw(context.Context) error                        { return v.do(context.Background(), "thaw") }
func (v *fakeVM) Changed(context.Context) ([]sparse.Range, error)   { return nil, nil }

func (v *fakeVM) Save(ctx context.Context, pages, state string) error {
	return errors.Join(v.do(ctx, "save"), os.WriteFile(pages, nil, 0o600), os.WriteFile(state, nil, 0o600))
}

func (v *fakeVM) Err() error {
	select {
	case <-v.ended:
		return machine.ErrStopped
	default:
		return nil
	}
}

func (v *fakeVM) Close() error {
	v.killedAt = time.Now()
	v.end()
	return nil
}

// rig is a supervisor on a fakeVM, in a synctest bubble.
type rig struct {
	*supervisor
	t  *testing.T
	vm *fakeVM
}

func withRig(t *testing.T, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		dirs, err := home.Find(t.TempDir())
		if err != nil {
			t.Fatal(err)
		}
		dir, err := state.Create(dirs, "")
		if err != nil {
			t.Fatal(err)
		}
		defer dir.Close()
		vm := &fakeVM{ended: make(chan struct{}), behaviour: map[string]func(context.Context) error{}}
		vm.end = sync.OnceFunc(func() { close(vm.ended) })
		config := &snapshotfmt.Config{
			Agent:   snapshotfmt.Agent{Capabilities: wire.Capabilities()},
			Machine: snapshotfmt.Machine{Memory: 1 << 30, Drives: []snapshotfmt.Drive{{Role: snapshotfmt.RoleState}}},
		}
		record := state.Record{Dir: dir.Name(), Info: sandbox.Info{ID: filepath.Base(dir.Name()), State: sandbox.StateStarting}}
		r := &rig{newSupervisor(control.Spec{Dirs: dirs, Bundle: snapshotfmt.Bundle{Config: config}}, record, vm), t, vm}
		template := t.TempDir()
		r.spec.Origin.Config, r.spec.Entry = config, template
		for _, name := range append(config.FileNames(), "whole.json") {
			if r.disk, err = os.Create(filepath.Join(template, name)); err != nil {
				t.Fatal(err)
			}
			defer r.disk.Close()
		}
		go r.run()
		test(r)
		r.fail(nil)
		<-r.gone
	})
}

var withState = sandbox.StartOptions{State: "v", StateSize: 64 << 20}

// outcome is a request's answer, once it has come.
type outcome struct {
	done chan struct{}
	err  error
}

func (r *rig) send(event func(answer)) *outcome {
	o := &outcome{done: make(chan struct{})}
	go r.ask(event, func(_ any, err error) { o.err = err; close(o.done) })
	synctest.Wait()
	return o
}

func (r *rig) begin(o sandbox.StartOptions) *outcome {
	r.spec.Options = o
	return r.send(func(reply answer) { r.start(&control.Stopwatch{}, reply) })
}

func (r *rig) request(request control.Request) *outcome {
	return r.send(func(reply answer) { r.handle(request, reply) })
}

// answered fails unless the answer has come, and holds want. "" is success.
func (r *rig) answered(o *outcome, want string) {
	r.t.Helper()
	synctest.Wait()
	select {
	case <-o.done:
	default:
		r.t.Fatalf("no answer yet, in phase %s", r.phase)
	}
	if (o.err == nil) != (want == "") || !strings.Contains(fmt.Sprint(o.err), want) {
		r.t.Fatalf("answered %v, want %q", o.err, want)
	}
}

// is checks the phase, and the state that a listing shows; "" is none.
func (r *rig) is(want phase, listed sandbox.State) state.Record {
	r.t.Helper()
	synctest.Wait()
	record, _ := state.Find(r.spec.Dirs, r.resources.ID)
	now := ended
	r.ask(func(reply answer) { now = r.phase; reply(nil, nil) }, func(any, error) {})
	if now != want || record.State != listed {
		r.t.Fatalf("it is %s and listed as %q, want %s and %q", now, record.State, want, listed)
	}
	return record
}

func (r *rig) asked(want string) {
	r.t.Helper()
	if got := r.vm.history(); got != want {
		r.t.Errorf("the VM was asked for %q, want %q", got, want)
	}
}
