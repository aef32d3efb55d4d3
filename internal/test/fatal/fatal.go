// Package fatal ends a test at an error.
package fatal

import "testing"

// If ends the test if err is not nil.
func If(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Check is If for code that has no test at hand. It panics.
func Check(err error) {
	if err != nil {
		panic(err)
	}
}

// Must returns the result of a call, or panics at its error.
func Must[T any](result T, err error) T {
	Check(err)
	return result
}
