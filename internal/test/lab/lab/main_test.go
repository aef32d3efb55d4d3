package main

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/lab"
)

func hear(t *testing.T, events string, silence time.Duration) (int, error) {
	near, far, err := newPort()
	fatal.If(t, err)
	defer near.Close()
	defer far.Close()
	fatal.Must(io.WriteString(far, events))
	return runJob(near, lab.Job{}, silence)
}

func TestSignsOfLifeAreNoStatus(t *testing.T) {
	if status, err := hear(t, `{} {} {"Status": 3}`, time.Hour); status != 3 || err != nil {
		t.Errorf("got %d, %v", status, err)
	}
}

func TestAFrozenLabIsGivenUp(t *testing.T) {
	if _, err := hear(t, `{}`, 10*time.Millisecond); err == nil || !strings.Contains(err.Error(), "froze") {
		t.Errorf("got %v", err)
	}
}
