// Package errkind sorts errors into kinds without changing what they say.
package errkind

import "fmt"

// Mark makes err match kind too, in errors.Is. Either may be nil.
func Mark(err, kind error) error {
	if err == nil || kind == nil {
		return err
	}
	return marked{err, kind}
}

type marked struct {
	error
	kind error
}

func (e marked) Unwrap() []error { return []error{e.error, e.kind} }

// Invalid makes err a caller's mistake, and says so. A nil err stays nil.
func Invalid(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrInvalid, err)
}
