package errkind

import (
	"errors"
	"io/fs"
	"syscall"
)

// The errors that keep their identity between processes. The packages that
// return them export and document them.
var (
	ErrInvalid      = errors.New("invalid option")
	ErrNoSandbox    = errors.New("no such sandbox")
	ErrNoProcess    = errors.New("no such process")
	ErrStopped      = errors.New("has stopped")
	ErrPaused       = errors.New("is paused")
	ErrNotWarm      = errors.New("no such sandbox is warm")
	ErrVolumeInUse  = errors.New("in use")
	ErrOutputLimit  = errors.New("the command's output passed its limit")
	ErrIncompatible = errors.New("incompatible host")
	ErrUntrusted    = errors.New("untrusted template")
	ErrNotFound     = errors.New("not found")
	ErrDenied       = errors.New("access denied")
	ErrTemporary    = errors.New("temporary fault")
	ErrConflict     = errors.New("conflict")
	ErrRefused      = errors.New("refused")
	ErrNoFUSE       = errors.New("FUSE is not available")
	ErrCorrupt      = errors.New("corrupt template")
	ErrTooLarge     = errors.New("template is too large")
	ErrNoRoom       = errors.New("the host has no room")
)

// NoRoom is ErrNoRoom, with the resource that is short. Detail may name the host's paths.
type NoRoom struct{ Resource, Detail string }

func (e *NoRoom) Error() string { return ErrNoRoom.Error() + " (" + e.Resource + "): " + e.Detail }

func (e *NoRoom) Unwrap() error { return ErrNoRoom }

// Code is how one kind of error is written in each protocol. Peers of earlier
// releases read these, so a value never changes.
type Code struct {
	Is error
	// Name is for the daemon's and the supervisor's protocols, and Status for HTTP.
	Name   string
	Status int
	// Errno is all that a client of the first release learns from a supervisor.
	Errno syscall.Errno
	// Byte is for the page server's protocol.
	Byte byte
}

// Codes are tried in order. The last is for any other error.
var Codes = []Code{
	{Is: ErrInvalid, Name: "invalid", Status: 400},
	{Is: ErrNoSandbox, Name: "no_sandbox", Status: 404},
	{Is: ErrNoRoom, Name: "no_room", Status: 429},
	{Is: ErrStopped, Name: "stopped", Status: 410},
	{Is: ErrPaused, Name: "paused", Status: 409},
	{Is: ErrNotWarm, Name: "not_warm", Status: 409},
	{Is: ErrVolumeInUse, Name: "volume_in_use", Status: 409, Errno: syscall.EBUSY},
	{Is: ErrConflict, Name: "conflict", Status: 409},
	{Is: ErrRefused, Name: "refused", Status: 422},
	{Is: ErrOutputLimit, Name: "output_limit", Status: 422},
	{Is: ErrIncompatible, Name: "incompatible", Status: 422},
	{Is: ErrUntrusted, Name: "untrusted", Status: 403},
	{Is: ErrNoFUSE, Byte: 1},
	{Is: ErrCorrupt, Byte: 2},
	{Is: ErrTooLarge, Byte: 3},
	{Is: ErrNotFound, Name: "no_template", Status: 404, Byte: 4},
	{Is: ErrDenied, Name: "store_denied", Status: 502, Byte: 5},
	{Is: ErrTemporary, Name: "temporary", Status: 503, Byte: 6},
	{Is: ErrNoProcess, Name: "no_process", Status: 404},
	{Is: syscall.ENOSPC, Name: "disk_full", Status: 507, Byte: 7},
	{Is: fs.ErrNotExist, Name: "no_file", Status: 404},
	{Is: fs.ErrExist, Name: "exists", Status: 409},
	{Is: fs.ErrPermission, Name: "permission", Status: 403},
	{Is: syscall.ECONNREFUSED, Name: "port_closed", Status: 502},
	{Name: "failed", Status: 500},
}

// Named returns the code of err among those that have a Name.
func Named(err error) Code {
	return find(func(c Code) bool { return c.Name != "" && errors.Is(err, c.Is) })
}

// FromName is the inverse of Named. It returns nil for an unknown name.
func FromName(name string) error {
	return find(func(c Code) bool { return c.Name == name && name != "" }).Is
}

// Byte returns the page server's byte for err, or 0.
func Byte(err error) byte {
	return find(func(c Code) bool { return c.Byte != 0 && errors.Is(err, c.Is) }).Byte
}

// FromByte is the inverse of Byte.
func FromByte(b byte) error { return find(func(c Code) bool { return c.Byte == b && b != 0 }).Is }

func find(match func(Code) bool) (c Code) {
	for _, c = range Codes {
		if match(c) {
			break
		}
	}
	return c
}
