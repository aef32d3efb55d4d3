package wire

import (
	"fmt"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// class is a kind of stream. Each has room of its own, so that whoever can reach
// a forwarded port cannot keep out a command, nor either of them the flush.
type class uint8

const (
	accepted class = iota // the agent's end of any stream
	connection
	command
	control
)

var budgets = [...]struct {
	limit int
	name  string
}{
	connection: {1024, "connections"},
	command:    {1024, "commands and copies"},
	control:    {256, "control requests"},
}

func classOf(request []byte) class {
	switch op, _ := SplitRequest(request); op {
	case OpDial:
		return connection
	case OpSetup, OpRenew, OpQuiesce, OpNetwork, OpPrepare, OpLookup, OpFlush, OpHold, OpRefresh, OpSealed, OpStandby:
		return control
	}
	return command
}

// admit says whether there is room for one more stream beside those that are open.
func (c class) admit(open int) error {
	if open < budgets[c].limit {
		return nil
	}
	return errkind.Mark(fmt.Errorf("the sandbox has %d %s open: close some", open, budgets[c].name), errkind.ErrTemporary)
}
