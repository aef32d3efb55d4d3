// Package logging joins log/slog to the Logf fields of the public API.
package logging

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
)

// New returns a logger that gives logf one sentence for each record: the values
// added by With, the message, and the record's own values, joined by colons.
// A nil logf discards.
func New(logf func(format string, args ...any)) *slog.Logger {
	if logf == nil {
		return Discard
	}
	return slog.New(handler{logf: logf})
}

// Discard logs nothing.
var Discard = slog.New(slog.DiscardHandler)

// Logf is the inverse of New.
func Logf(log *slog.Logger) func(format string, args ...any) {
	return func(format string, args ...any) { log.Info(fmt.Sprintf(format, args...)) }
}

type handler struct {
	logf   func(format string, args ...any)
	prefix string
}

func (handler) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }

func (h handler) Handle(_ context.Context, r slog.Record) error {
	line := h.prefix + r.Message
	r.Attrs(func(a slog.Attr) bool { line += ": " + a.Value.String(); return true })
	h.logf(strings.ReplaceAll(line, "%", "%%"))
	return nil
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	for _, a := range attrs {
		h.prefix += a.Value.String() + ": "
	}
	return h
}

func (h handler) WithGroup(string) slog.Handler { return h }
