package fleet

import (
	"context"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/sandbox/capture"
	"github.com/sbxkit/sbxkit/internal/vm/egress/inject"
	"github.com/sbxkit/sbxkit/sandbox"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

var testConfig = &snapshotfmt.Config{
	Platform: snapshotfmt.Platform{Arch: "amd64", VMM: "qemu", SnapshotVersion: "1", Emulated: true},
	Machine:  snapshotfmt.Machine{CPUs: 1, Memory: 1 << 30}, Sandbox: &snapshotfmt.Sandbox{},
}

// world is what pretended machines share. It fails the test if a sandbox runs on two.
type world struct {
	t        *testing.T
	mu       sync.Mutex
	machines []*machine
	pushed   map[digest.Digest]state
}

// state is all of a pretended sandbox.
type state struct {
	info        sandbox.Info
	inject      []sandbox.Injection
	authorities inject.Authorities
	disk        string
}

type machine struct {
	service.Node
	*world
	guests map[string]*state
	// refusal is the error of each start and resume, and pushFault of each push.
	refusal, pushFault error
}

func (w *world) newMachine() *machine {
	w.mu.Lock()
	defer w.mu.Unlock()
	m := &machine{world: w, guests: map[string]*state{}}
	w.machines = append(w.machines, m)
	return m
}

func (m *machine) edit(do func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	do()
}

// all returns a copy of each of its sandboxes.
func (m *machine) all() (all []state) {
	m.edit(func() {
		for _, s := range m.guests {
			all = append(all, *s)
		}
	})
	return all
}

func (m *machine) run(s state, opts sandbox.StartOptions) (service.Guest, error) {
	if m.refusal != nil {
		return nil, m.refusal
	}
	for _, other := range m.machines {
		if twin := other.guests[s.info.ID]; twin != nil && twin.info.State == sandbox.StateRunning {
			m.t.Errorf("%s runs twice", s.info.ID)
		}
	}
	s.info.State, s.info.Expires, s.info.Allow, s.info.OnTTL, s.inject = sandbox.StateRunning, time.Now().Add(opts.TTL), opts.Allow, opts.OnTTL, opts.Inject
	m.guests[s.info.ID] = &s
	return &guest{machine: m, info: s.info}, nil
}

func (m *machine) Start(_ context.Context, ref string, opts sandbox.StartOptions) (service.Guest, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	id := service.NewID()
	return m.run(state{info: sandbox.Info{ID: id, Template: ref}, authorities: inject.Authorities{{Key: []byte("key of " + id)}}}, opts)
}

func (m *machine) Resume(ctx context.Context, what string, opts sandbox.StartOptions) (service.Guest, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.guests[what]; s != nil {
		return m.run(*s, opts)
	}
	s, ok := m.pushed[digest.Digest(what[max(0, len(what)-len(digest.FromString(""))):])]
	if !ok {
		return nil, sandbox.ErrNoSandbox
	}
	s.authorities = capture.AuthoritiesOf(ctx)
	return m.run(s, opts)
}

func (m *machine) Find(_ context.Context, id string) (service.Guest, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.guests[id]; s != nil {
		return &guest{machine: m, info: s.info}, nil
	}
	return nil, sandbox.ErrNoSandbox
}

func (m *machine) Capture(id string) (*capture.Capture, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := &capture.Capture{Config: testConfig, Authorities: m.guests[id].authorities}
	for _, i := range m.guests[id].inject {
		if m.guests[id].disk == string(i.From.Value) {
			c.Secret = i.Header
		}
	}
	return c, nil
}

func (*machine) Describe(context.Context, string) (*snapshotfmt.Config, error) {
	return testConfig, nil
}
func (*machine) List(context.Context) ([]sandbox.Info, error) { return nil, nil }
func (*machine) PausedSize(context.Context, string) int64     { return 1 }
func (*machine) Fetch(context.Context, string) error          { return nil }
func (*machine) RemoveTemplate(context.Context, string) error { return nil }
func (*machine) Platform(context.Context, string) (snapshotfmt.Platform, error) {
	return testConfig.Platform, nil
}

type guest struct {
	service.Guest
	machine *machine
	info    sandbox.Info
}

func (g *guest) with(do func(*state) error) error {
	g.machine.mu.Lock()
	defer g.machine.mu.Unlock()
	if s := g.machine.guests[g.info.ID]; s != nil {
		return do(s)
	}
	return sandbox.ErrStopped
}

func (g *guest) Info() sandbox.Info                         { return g.info }
func (*guest) Update(context.Context, sandbox.Update) error { return nil }
func (*guest) Usage(context.Context) (sandbox.Usage, error) { return sandbox.Usage{CPUs: 1}, nil }
func (*guest) Snapshot(context.Context, sandbox.SnapshotOptions) (sandbox.Snapshot, error) {
	return sandbox.Snapshot{}, nil
}

func (g *guest) Stop(context.Context) error {
	g.machine.edit(func() { delete(g.machine.guests, g.info.ID) })
	return nil
}

func (g *guest) Pause(_ context.Context, opts sandbox.SnapshotOptions) (pushed sandbox.Snapshot, err error) {
	err = g.with(func(s *state) error {
		if s.info.State = sandbox.StatePaused; opts.Push == "" {
			return nil
		}
		pushed.Digest = digest.FromString(opts.Push).String()
		g.machine.pushed[digest.Digest(pushed.Digest)] = state{info: s.info, disk: s.disk}
		return g.machine.pushFault
	})
	return pushed, err
}

// WriteFrom appends, so that a write which is made twice shows.
func (g *guest) WriteFrom(_ context.Context, path string, content io.Reader, _ sandbox.WriteOptions) (sandbox.FileInfo, error) {
	data, err := io.ReadAll(content)
	if err != nil {
		return sandbox.FileInfo{}, err
	}
	return sandbox.FileInfo{Path: path}, g.with(func(s *state) error {
		if s.info.State != sandbox.StateRunning {
			return errkind.ErrPaused
		}
		s.disk += string(data)
		return nil
	})
}

func (g *guest) ReadTo(_ context.Context, _ string, w io.Writer, _ sandbox.ReadOptions) error {
	var disk string
	if err := g.with(func(s *state) error { disk = s.disk; return nil }); err != nil {
		return err
	}
	_, err := io.WriteString(w, disk)
	return err
}
