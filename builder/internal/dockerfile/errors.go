package dockerfile

import (
	"errors"
	"fmt"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

var (
	// ErrInvalid is wrapped by errors in the Dockerfile or in what it names.
	ErrInvalid = errors.New("invalid Dockerfile")
	// ErrStep is wrapped by the error of a RUN step that did not succeed.
	ErrStep = errors.New("a RUN step failed")
)

// position is a line of a file. Line 0 stands for the whole file.
type position struct {
	file string
	line int
}

func (p position) String() string {
	if p.line == 0 {
		return p.file
	}
	return fmt.Sprintf("%s:%d", p.file, p.line)
}

// locate puts the position before err, unless it has one already.
func (p position) locate(err error) error {
	if _, done := errors.AsType[*locatedError](err); done || err == nil {
		return err
	}
	return &locatedError{p, err}
}

type locatedError struct {
	at  position
	err error
}

func (e *locatedError) Error() string { return fmt.Sprintf("%s: %v", e.at, e.err) }
func (e *locatedError) Unwrap() error { return e.err }

func invalid(err error) error { return errkind.Mark(err, ErrInvalid) }

func invalidf(format string, args ...any) error { return invalid(fmt.Errorf(format, args...)) }
