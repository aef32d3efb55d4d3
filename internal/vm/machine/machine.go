// Package machine runs one VM and talks to the agent in it.
package machine

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/printable"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/guest"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/vmm"
)

// maxConsoleLog bounds what one guest can write to a console log.
const maxConsoleLog = 16 << 20

// ErrStopped means that a VM ended without being asked to.
var ErrStopped = errors.New("the guest stopped")

// NewID returns a name for a VM, which also serves as its hostname.
func NewID() string {
	var id [wire.HostnameLength / 2]byte
	_, _ = rand.Read(id[:]) // it never fails
	return hex.EncodeToString(id[:])
}

// Process is a launched VMM. Whichever process holds its files owns it.
type Process struct {
	Spec vmm.Spec
	PID  int
	// Closing the last copy of Lifeline kills the VMM. Output ends when it has ended.
	Lifeline, Output *os.File
}

// Launch starts a VMM and returns at once.
func Launch(driver vmm.Driver, spec vmm.Spec) (*Process, error) {
	lifelineEnd, lifeline, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer lifelineEnd.Close()
	output, outputEnd, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, lifeline.Close())
	}
	defer outputEnd.Close()
	pid, err := driver.Launch(spec, vmm.Files{Output: outputEnd, Lifeline: lifelineEnd})
	if err != nil {
		return nil, errors.Join(err, lifeline.Close(), output.Close(), driver.Release(spec))
	}
	return &Process{Spec: spec, PID: pid, Lifeline: lifeline, Output: output}, nil
}

// Machine is a VM that this process owns.
type Machine struct {
	// Guest is set once Connect has succeeded.
	Guest *guest.Client

	driver  vmm.Driver
	process *Process
	console printable.Tail
	ended   chan struct{}
	starved bool // set before ended is closed

	vm      vmm.VM
	channel *guest.Channel
	network sync.WaitGroup
	close   func() error
}

// Own takes charge of a launched VMM. log, if not nil, gets its console.
func Own(driver vmm.Driver, p *Process, log io.Writer) *Machine {
	m := &Machine{driver: driver, process: p, ended: make(chan struct{})}
	m.close = sync.OnceValue(m.end)
	m.Expend(false)
	go func() {
		defer close(m.ended)
		output := io.TeeReader(p.Output, &m.console)
		if log != nil {
			_, _ = io.CopyN(log, output, maxConsoleLog) // a broken log must not block the guest
		}
		_, _ = io.Copy(io.Discard, output)
		reporter, ok := driver.(vmm.MemoryReporter)
		m.starved = ok && reporter.KilledForMemory(p.Spec)
	}()
	return m
}

// Connect boots or restores the guest and opens the channel to its agent.
func (m *Machine) Connect(ctx context.Context) error {
	ctx, cancel := m.whileRunning(ctx)
	defer cancel()
	vm, err := m.driver.Connect(ctx, m.process.Spec)
	if err != nil {
		return m.Explain(err)
	}
	m.vm = vm
	conn, err := vm.Dial(ctx)
	if err != nil {
		return m.Explain(fmt.Errorf("reaching the guest's agent: %w", err))
	}
	m.channel = guest.NewChannel(conn)
	m.Guest = m.channel.Client
	return nil
}

// whileRunning returns a context that also ends when the VMM does.
func (m *Machine) whileRunning(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-m.ended:
			cancel(ErrStopped)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// Channel is the connection to the agent, for an owner that relays requests.
func (m *Machine) Channel() *guest.Channel { return m.channel }

// VM is the driver's handle, once Connect has succeeded.
func (m *Machine) VM() vmm.VM { return m.vm }

// Attach puts a file behind the placeholder drive that has the given role.
func (m *Machine) Attach(ctx context.Context, role, path string) error {
	return m.vm.Attach(ctx, role, path)
}

// ServeNetwork gives the guest its network, until a snapshot or the end.
func (m *Machine) ServeNetwork(config egress.Config) error {
	if err := config.Policy.Validate(); err != nil {
		return err
	}
	link, err := m.channel.Network(context.Background())
	if err != nil {
		return err
	}
	m.network.Go(func() {
		if err := egress.Serve(context.Background(), link, config); err != nil && !errors.Is(err, wire.ErrClosed) {
			fmt.Fprintf(&m.console, "the guest's network failed: %v\n", err)
		}
	})
	return nil
}

// Done is closed when the VMM has ended.
func (m *Machine) Done() <-chan struct{} { return m.ended }

// KilledForMemory reports whether the VMM has ended because the host's kernel found
// its cgroup, or the host, out of memory. That is known only of a jailed one.
func (m *Machine) KilledForMemory() bool { return m.Err() != nil && m.starved }

// Err describes the VMM's end, with the console's last lines. Before it, Err is nil.
func (m *Machine) Err() error {
	select {
	case <-m.ended:
	default:
		return nil
	}
	if m.starved {
		return fmt.Errorf("%w: the host's kernel killed its VMM for lack of memory: raise vmm_memory in config.yaml, or run fewer sandboxes", ErrStopped)
	}
	// A panic's reason is followed by more trace than is worth quoting.
	before, reason, panicked := strings.Cut(m.console.String(), "Kernel panic - not syncing: ")
	if !panicked {
		return fmt.Errorf("%w%s", ErrStopped, m.console.Quote("its console ended with"))
	}
	reason, _, _ = strings.Cut(reason, "\n")
	if strings.Contains(reason, "deadlocked on memory") { // the agent needed a page, and nothing was left to kill
		reason = "it ran out of memory: raise the recipe's memory, now " + units.FormatSize(m.process.Spec.Memory)
	}
	var last printable.Tail
	fmt.Fprint(&last, before[:strings.LastIndexByte(before, '\n')+1])
	return fmt.Errorf("%w: its kernel panicked: %s%s", ErrStopped, printable.Text(reason), last.Quote("its console before that"))
}

// Explain adds the console's last lines to an error if the VMM's end caused it.
func (m *Machine) Explain(err error) error {
	if _, fromAgent := errors.AsType[*wire.Failure](err); err == nil || fromAgent || errors.Is(err, context.Canceled) {
		return err
	}
	select {
	case <-m.ended:
	case <-time.After(time.Second): // sockets close a moment before the console does
		return err
	}
	if errors.Is(err, wire.ErrClosed) || errors.Is(err, ErrStopped) {
		return m.Err()
	}
	return fmt.Errorf("%w: %w", err, m.Err())
}

// Console holds the end of the guest's console and the VMM's own messages.
func (m *Machine) Console() *printable.Tail { return &m.console }

// Close kills the VMM and waits for its end. It leaves the VM's directory.
func (m *Machine) Close() error { return m.close() }

func (m *Machine) end() error {
	running := m.Err() == nil
	err := m.process.Lifeline.Close()
	if running {
		awaitExit(m.process.PID)
	}
	<-m.ended
	if m.channel != nil {
		_ = m.channel.Close() // its far end is gone, as is the VM's
	}
	if m.vm != nil {
		_ = m.vm.Close()
	}
	m.network.Wait()
	return errors.Join(err, m.process.Output.Close(), m.driver.Release(m.process.Spec))
}

// awaitExit waits for a killed process that may not be our child. Its output
// can close before its drives do, and the next VM may need those.
func awaitExit(pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 10_000)
	}
}
