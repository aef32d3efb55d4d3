// Package rollout puts the operator's templates on the fleet's nodes. The leading
// gateway resolves each tag and assigns the version to a few nodes at a time. Each
// node restores what it is assigned, keeps its pool, and reports.
package rollout

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/registry"
)

// Why a node does not serve a version.
const (
	reasonUnsigned       = "Unsigned"
	reasonMissing        = "Missing"
	reasonDoesNotFit     = "DoesNotFit"
	reasonDoesNotRestore = "DoesNotRestore"
	reasonBadRef         = "BadReference"
	// These say nothing of the version, and so halt no rollout.
	reasonDenied      = "StoreDenied"
	reasonUnreachable = "StoreUnreachable"
	reasonNoRoom      = "NoRoom"
	// These are the controller's.
	reasonWaiting  = "Waiting"
	reasonTrying   = "Trying"
	reasonDraining = "Draining"
	reasonSilent   = "Silent"
)

func reasonFor(err error, otherwise string) string {
	for _, known := range []struct {
		err    error
		reason string
	}{
		{errkind.ErrUntrusted, reasonUnsigned},
		{errkind.ErrIncompatible, reasonDoesNotFit},
		{errkind.ErrNotFound, reasonMissing},
		{registry.ErrBadRef, reasonBadRef},
		{errkind.ErrNoRoom, reasonNoRoom},
		{syscall.ENOSPC, reasonNoRoom},
		{errkind.ErrDenied, reasonDenied},
		{errkind.ErrTemporary, reasonUnreachable},
	} {
		if errors.Is(err, known.err) {
			return known.reason
		}
	}
	return otherwise
}

func isPassing(reason string) bool {
	return reason == reasonDenied || reason == reasonUnreachable || reason == reasonNoRoom
}

// message is short, since every gateway keeps every node's.
func message(err error) string { return fmt.Sprintf("%.600s", err) }
