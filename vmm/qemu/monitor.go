package qemu

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/vmm/internal/launch"
)

// maxExchange bounds what QEMU may send in answer to one batch of commands.
const maxExchange = 1 << 20

// monitor speaks QMP.
type monitor struct {
	conn    *net.UnixConn
	budget  *io.LimitedReader
	decoder *json.Decoder
}

type command struct {
	Execute   string `json:"execute"`
	Arguments object `json:"arguments,omitempty"`
}

// message is a greeting, a reply or an event.
type message struct {
	Return json.RawMessage
	Error  *struct{ Desc string }
	Event  string
	Data   struct{ Status string }
}

func newMonitor(conn *net.UnixConn) *monitor {
	budget := &io.LimitedReader{R: conn}
	return &monitor{conn, budget, json.NewDecoder(budget)}
}

// run sends commands in one write and waits for their replies and, if until is
// not nil, for an event that it accepts.
func (m *monitor) run(ctx context.Context, until func(message) bool, commands ...command) error {
	var batch bytes.Buffer
	for _, c := range commands {
		if err := json.NewEncoder(&batch).Encode(c); err != nil {
			return err
		}
	}
	m.budget.N = maxExchange
	return launch.Exchange(ctx, m.conn, func() error {
		if _, err := m.conn.Write(batch.Bytes()); err != nil {
			return fmt.Errorf("QEMU has ended: %w", err)
		}
		return m.await(until, commands)
	})
}

// give passes QEMU an open file, which later commands call by name.
func (m *monitor) give(ctx context.Context, name string, file *os.File) error {
	// The descriptor rides on white space, and waits for the command that claims it.
	if _, _, err := m.conn.WriteMsgUnix([]byte(" "), unix.UnixRights(int(file.Fd())), nil); err != nil {
		return fmt.Errorf("QEMU has ended: %w", err)
	}
	return m.run(ctx, nil, command{"getfd", object{"fdname": name}})
}

func (m *monitor) await(until func(message) bool, pending []command) error {
	var refusal error
	for len(pending) > 0 || (until != nil && refusal == nil) {
		var msg message
		if err := m.decoder.Decode(&msg); err != nil {
			return errors.Join(refusal, fmt.Errorf("QEMU has ended: %w", err))
		}
		switch {
		case msg.Event != "":
			if until != nil && until(msg) {
				until = nil
			}
		case len(pending) > 0 && (msg.Return != nil || msg.Error != nil):
			if msg.Error != nil && refusal == nil {
				refusal = fmt.Errorf("QEMU refused %s: %s", pending[0].Execute, msg.Error.Desc)
			}
			pending = pending[1:]
		}
	}
	return refusal
}
