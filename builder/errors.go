package builder

import (
	"errors"
	"fmt"
	"strings"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// The kinds of failure that callers tell apart. A fault that a retry may cure
// wraps registry.ErrTemporary.
var (
	// ErrInvalid means a mistake in the options, the recipe or its Dockerfile.
	ErrInvalid = errors.New("invalid build")
	// ErrGate means that a template is not fit to publish: it failed its
	// rehearsal, its verification or a limit, or it holds a build secret.
	ErrGate = errors.New("a gate failed")
)

// StageError is the failure of one stage.
type StageError struct {
	Stage string
	Err   error
	// Output is the guest's last lines.
	Output string
	// Log is the path of the whole output.
	Log string
}

func (e *StageError) Error() string {
	message := fmt.Sprintf("stage %s: %v", e.Stage, e.Err)
	if e.Output != "" {
		message += "\nthe guest's last output:\n  | " + strings.ReplaceAll(e.Output, "\n", "\n  | ")
	}
	if e.Log != "" {
		message += "\nfull log: " + e.Log
	}
	return message
}

func (e *StageError) Unwrap() error { return e.Err }

// withOutput attaches a guest's last output to err. The stage fills in the rest.
func withOutput(err error, output string) error {
	if _, has := errors.AsType[*StageError](err); has || err == nil {
		return err
	}
	return &StageError{Err: err, Output: output}
}

// mark makes err match kind.
func mark(err, kind error) error {
	if stage, ok := errors.AsType[*StageError](err); ok {
		stage.Err = errkind.Mark(stage.Err, kind)
		return stage
	}
	return errkind.Mark(err, kind)
}

func invalidf(format string, args ...any) error { return mark(fmt.Errorf(format, args...), ErrInvalid) }
