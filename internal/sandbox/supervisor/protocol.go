package supervisor

import (
	"encoding/json"
	"errors"
	"syscall"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/internal/node/volume"
	"github.com/sbxkit/sbxkit/vmm"
)

// A connection to the control socket begins with one message: a request for the
// agent, after which it is that request's stream, or an order for the supervisor.
// Supervisors outlive upgrades of their clients, so orders only gain fields.
const (
	kindGuest = wire.KindEntry
	kindOrder = wire.KindData
)

type order struct {
	Verb    string
	Options Options       `json:",omitzero"`
	Port    Port          `json:",omitzero"`
	TTL     time.Duration `json:",omitempty"`
}

const (
	verbClaim   = "claim"
	verbForward = "forward"
	verbTTL     = "ttl"
	verbConsole = "console"
	verbWait    = "wait"
	verbConfig  = "config"
	verbTether  = "tether" // the sandbox stops when this connection closes
	verbStop    = "stop"
)

// handover is what a launcher sends its new supervisor, along with these
// descriptors. The supervisor answers when the sandbox is ready. It stops the
// sandbox when the launcher's socket closes, unless a wire.KindEnd came first.
type handover struct {
	Spec    Spec
	VMM     vmm.Info
	VM      vmm.Spec
	VMMPID  int
	Watched bool
	Watch   stopwatch
}

const (
	launcherFD = 3 + iota
	lifelineFD
	outputFD
	directoryFD
	holdFD
	watchFD
)

func send(m *wire.Messages, kind wire.Kind, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return m.Send(kind, data)
}

func receive(m *wire.Messages, kind wire.Kind, value any) error {
	data, err := m.Expect(kind)
	if errors.Is(err, syscall.EBUSY) {
		return errkind.Mark(err, volume.ErrInUse)
	} else if err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}

// reply sends a result or an error. A client that has gone needs neither.
func reply(m *wire.Messages, result any, err error) {
	if err == nil {
		_ = send(m, wire.KindDone, result)
		return
	}
	failure, ok := err.(*wire.Failure) //nolint:errorlint // a wrapped one would lose its context
	if !ok {
		failure = &wire.Failure{Message: err.Error()}
	}
	_ = m.Send(wire.KindError, wire.Encode(failure))
}

// refusal is err as a client may see it: with no secret, and with EBUSY for
// volume.ErrInUse, which receive turns back.
func (s *supervisor) refusal(err error) error {
	failure := &wire.Failure{Message: s.mask(err.Error())}
	if errors.Is(err, volume.ErrInUse) {
		failure.Errno = uint32(syscall.EBUSY)
	}
	return failure
}

// answered reports whether err is the supervisor's own word, not a lost connection.
func answered(err error) bool {
	_, ok := errors.AsType[*wire.Failure](err)
	return ok
}
