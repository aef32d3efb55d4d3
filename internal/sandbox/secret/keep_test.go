package secret

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sbxkit/sbxkit/internal/base/logging"
)

type timeline struct {
	start  time.Time
	events []string
}

func (l *timeline) Put(_ context.Context, _ string, value []byte) error {
	l.events = append(l.events, fmt.Sprintf("%v put %s", time.Since(l.start), value))
	return nil
}

func (l *timeline) Remove(context.Context, string) error {
	l.events = append(l.events, fmt.Sprintf("%v remove", time.Since(l.start)))
	return nil
}

func TestKeep(t *testing.T) {
	command := Spec{ID: "a", Command: "unused", TTL: 20 * time.Second}
	for _, c := range []struct {
		name string
		spec Spec
		// Fetches fail until failUntil, and each takes delay.
		failUntil, delay time.Duration
		want             string
	}{
		{"renews half-way", command, 0, 0, "10s put v, 20s put v, 30s put v"},
		{"retries before expiry", command, 13 * time.Second, 0, "14s put v, 24s put v, 34s put v"},
		{"removes, then recovers", command, 27 * time.Second, 0, "20s remove, 28s put v"},
		{"a slow command delays no removal", command, 0, 15 * time.Second, "20s remove, 25s put v, 30s remove"},
		{"a value that is stale on arrival is dropped", command, 0, 21 * time.Second, "20s remove"},
		{"a fixed value only expires", Spec{ID: "a", Value: []byte("v"), TTL: 20 * time.Second}, 0, 0, "20s remove"},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), 35*time.Second)
				defer cancel()
				sink := &timeline{start: time.Now()}
				keeper{c.spec, sink, logging.New(t.Logf), 2 * time.Second}.run(ctx, func(context.Context) ([]byte, error) {
					if time.Sleep(c.delay); time.Since(sink.start) < c.failUntil {
						return nil, errors.New("the vault is down")
					}
					return []byte("v"), nil
				})
				if got := strings.Join(sink.events, ", "); got != c.want {
					t.Errorf("got %q, want %q", got, c.want)
				}
			})
		})
	}
}
