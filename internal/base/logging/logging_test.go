package logging_test

import (
	"fmt"
	"io"
	"slices"
	"testing"

	"github.com/sbxkit/sbxkit/internal/base/logging"
)

func TestRecordsBecomeSentences(t *testing.T) {
	var got []string
	log := logging.New(func(format string, args ...any) { got = append(got, fmt.Sprintf(format, args...)) })
	log.With("template", "web:1").Warn("warming a sandbox", "error", io.EOF)
	log.Debug("hidden")
	logging.Logf(log)("%d%% done", 5)
	if want := []string{"web:1: warming a sandbox: EOF", "5% done"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
