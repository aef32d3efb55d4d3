package main

import (
	"errors"
	"fmt"
	"testing"

	"github.com/sbxkit/sbxkit/builder"
	"github.com/sbxkit/sbxkit/builder/recipe"
	"github.com/sbxkit/sbxkit/registry"
)

func TestExitCodes(t *testing.T) {
	for cause, want := range map[error]int{
		errors.New("exit status 1"): 1, registry.ErrDenied: 1,
		recipe.ErrInvalid: 2, builder.ErrInvalid: 2,
		builder.ErrGate:       3,
		registry.ErrTemporary: 75, errTimeout: 75,
	} {
		if got := exitCode(&builder.StageError{Stage: "any", Err: fmt.Errorf("doing it: %w", cause)}); got != want {
			t.Errorf("%v: got %d, want %d", cause, got, want)
		}
	}
}
