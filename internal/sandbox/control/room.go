package control

import (
	"context"
	"hash/fnv"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/sandbox/room"
)

// yieldTimeout keeps a start from waiting long for a supervisor that is stuck.
const yieldTimeout = 10 * time.Second

// Needs returns the sandbox's entry in its host's ledger, as it is at the start.
func (s *Spec) Needs(id string) room.Entry {
	var scratch unix.Stat_t
	_ = unix.Stat(s.Bundle.Scratch, &scratch) // copying it reports a missing one
	name := fnv.New64a()
	_, _ = name.Write([]byte(s.Bundle.Memory)) // it cannot fail
	guest := s.Bundle.Config.Machine
	return room.Entry{ID: id, CPUs: int64(guest.CPUs), Memory: guest.Memory, Disk: scratch.Blocks * 512, Template: int64(name.Sum64()), Warm: s.Warm}
}

// Yield ends a sandbox if it still waits in a pool, and waits until it is gone.
func Yield(ctx context.Context, dirs home.Dirs, id string) {
	ctx, cancel := context.WithTimeout(ctx, yieldTimeout)
	defer cancel()
	c := &Client{dirs: dirs, id: id, dir: filepath.Join(dirs.Sandboxes(), id)}
	_ = c.untilEnd(ctx, MethodYield) // the ledger shows whether it has
}
