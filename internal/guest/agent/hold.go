package agent

import (
	"io"
	"runtime/debug"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// hold is what the agent remembers across a capture, in the source and in clones.
type hold struct {
	session atomic.Pointer[wire.Session] // the one that was last held
	// used says that programs have run since the identity's files were mapped.
	used atomic.Bool
}

// holdSession does little, since a fork waits for it. The disks need no sync:
// they are captured with the memory that caches them.
func (a *agent) holdSession(session *wire.Session, stream *wire.Stream) {
	a.secrets.wipe()
	a.hold.used.Store(true)
	a.hold.session.Store(session)
	session.AnswerHold(stream)
}

// resumeOn gives a new channel to the held session, if there is one.
func (h *hold) resumeOn(channel io.ReadWriteCloser) bool {
	session := h.session.Load()
	return session != nil && session.Move(channel)
}

func (a *agent) refresh(c *call) (wire.Record, error) {
	var r wire.Renew
	if err := wire.Decode(c.args, &r); err != nil {
		return nil, err
	}
	return nil, a.identity.catchUp(&r)
}

// followEdits finds the identity anew in the clone of a guest that has been used.
func (a *agent) followEdits() error {
	if !a.hold.used.Swap(false) || a.identity.rescan() {
		return nil
	}
	return a.identity.mapFiles()
}

// rescan is the quick half of mapFiles. It fails if the mappings no longer serve.
func (id *identity) rescan() (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }() // a program truncated a file just now
	id.hostnames, id.machineIDs = nil, nil
	for i, target := range identityFiles {
		var stat unix.Stat_t
		if i >= len(id.mapped) || unix.Stat(backing(target), &stat) != nil || stat.Size != int64(len(id.mapped[i])) {
			return false
		}
		found := occurrences(id.mapped[i], id.machineID)
		if target == machineIDFile && len(found) == 0 {
			return false
		}
		id.machineIDs = append(id.machineIDs, found...)
		id.hostnames = append(id.hostnames, occurrences(id.mapped[i], id.hostname)...)
	}
	return true
}
