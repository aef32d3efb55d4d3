// Package control is the protocol of a supervisor's socket, and its client.
package control

import (
	"encoding/json"
	"errors"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
	"github.com/sbxkit/sbxkit/sandbox"
)

// A connection to the socket begins with one message: a request for the agent,
// after which it is that request's stream, or a Request for the supervisor.
const (
	KindGuest   = wire.KindEntry
	KindRequest = wire.KindData
)

// FlushTimeout is how long a guest gets to put its state volume in order.
const FlushTimeout = 30 * time.Second

// Request asks a supervisor for something. Supervisors outlive upgrades of their
// clients, so it only gains fields.
type Request struct {
	Method    string               `json:"Verb"`
	Options   sandbox.StartOptions `json:",omitzero"`
	CachedTag bool                 `json:",omitempty"`
	Port      sandbox.Port         `json:",omitzero"`
	Update    sandbox.Update       `json:",omitzero"`
	Save      Save                 `json:",omitzero"`
	TTL       time.Duration        `json:",omitempty"`
}

// Save asks for a capture.
type Save struct {
	// Dir is a capture.Temp that the client holds.
	Dir string
	// Copies says that the capture will be run or stored beside the sandbox itself,
	// and Leaves that it will leave this host.
	Copies, Leaves bool
	IncludeProject bool
	// Pause keeps the guest stopped. The supervisor sends wire.KindStarted when the
	// paused sandbox is on the disk. The client sends wire.KindAck while it works, and
	// then wire.KindEnd, or wire.KindSignal to have the sandbox run on after all.
	Pause bool
}

// The methods.
const (
	MethodClaim   = "claim"
	MethodForward = "forward"
	MethodTTL     = "ttl"
	MethodConsole = "console"
	MethodWait    = "wait"
	MethodConfig  = "config"
	MethodTether  = "tether" // the sandbox stops when this connection closes
	MethodUpdate  = "update"
	MethodStats   = "stats"
	MethodSave    = "save"
	MethodYield   = "yield" // a stop, unless the sandbox has been claimed
	MethodStop    = "stop"
)

// Send writes one message in JSON.
func Send(m *wire.Messages, kind wire.Kind, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return m.Send(kind, data)
}

// Receive reads what Send or Reply wrote.
func Receive(m *wire.Messages, kind wire.Kind, value any) error {
	data, err := m.Expect(kind)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}

// Reply sends a result or an error. A client that has gone needs neither.
func Reply(m *wire.Messages, result any, err error) {
	if err == nil {
		_ = Send(m, wire.KindDone, result)
		return
	}
	code := errkind.Named(err)
	_ = m.Send(wire.KindError, wire.Encode(&wire.Failure{Message: err.Error(), Errno: uint32(code.Errno), Kind: code.Name}))
}

// answered reports whether err is the supervisor's own word, not a lost connection.
func answered(err error) bool {
	_, ok := errors.AsType[*wire.Failure](err)
	return ok
}
