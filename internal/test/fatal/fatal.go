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
