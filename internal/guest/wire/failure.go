package wire

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/printable"
)

// Failure is an error in the guest.
type Failure struct {
	Message string
	Errno   uint32 // or 0
	Kind    string // the Name of an errkind.Code, or empty
}

func (f *Failure) fields(c *codec) {
	text(c, &f.Message)
	number(c, &f.Errno)
	text(c, &f.Kind)
}

// NewFailure describes err for the other side.
func NewFailure(err error) *Failure {
	errno, _ := errors.AsType[syscall.Errno](err)
	f := &Failure{Message: err.Error(), Errno: uint32(errno)}
	if code := errkind.Named(err); code.Is != nil {
		f.Kind = code.Name
	}
	return f
}

// Invalidf is the error for a caller's own mistake.
func Invalidf(format string, args ...any) error {
	return errkind.Mark(fmt.Errorf(format, args...), errkind.ErrInvalid)
}

func (f *Failure) Error() string { return printable.Text(f.Message) }

// Unwrap lets errors.Is see fs.ErrNotExist, errkind.ErrInvalid and their like.
func (f *Failure) Unwrap() (errs []error) {
	if f.Errno != 0 {
		errs = append(errs, syscall.Errno(f.Errno))
	}
	if kind := errkind.FromName(f.Kind); kind != nil {
		return append(errs, kind)
	}
	if f.callersMistake() {
		return append(errs, errkind.ErrInvalid)
	}
	return errs
}

// callersMistake goes by the errno, and by the words of agents that send no Kind.
func (f *Failure) callersMistake() bool {
	switch syscall.Errno(f.Errno) {
	case syscall.ENOTDIR, syscall.EISDIR, syscall.ENAMETOOLONG, syscall.ELOOP, syscall.E2BIG, syscall.ENOEXEC, syscall.EROFS:
		return true
	}
	return slices.ContainsFunc([]string{
		"is not in the image's /etc/", "no command was given", "has no writable layer", "is not a directory: end it with /",
	}, func(words string) bool { return strings.Contains(f.Message, words) })
}
