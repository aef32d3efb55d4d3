// Package errkind sorts errors into kinds without changing what they say.
package errkind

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
