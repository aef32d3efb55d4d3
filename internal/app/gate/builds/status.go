package builds

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
)

const (
	// maxLog bounds a build's log in memory, and entryCost is what a line takes beside its text.
	maxLog, entryCost = 1 << 20, 64
	maxPage           = 500
)

// The states of a build, as the SDKs know them.
const (
	waiting  = "waiting"
	building = "building"
	ready    = "ready"
	failed   = "error"
)

type logEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
}

// reason is why a build failed. Step is "base", a step's number from 1, or "finalize".
type reason struct {
	Message string `json:"message"`
	Step    string `json:"step,omitempty"`
}

type status struct {
	TemplateID string     `json:"templateID"`
	BuildID    string     `json:"buildID"`
	Status     string     `json:"status"`
	Logs       []string   `json:"logs"`
	LogEntries []logEntry `json:"logEntries"`
	Reason     *reason    `json:"reason,omitempty"`
}

// build is one that was asked for.
type build struct {
	// id is that of the template that it makes, and name what callers know that by.
	id, name     string
	tags         []string
	cpus         int
	memory, disk int64

	mu      sync.Mutex
	state   string
	log     []logEntry
	logSize int
	reason  *reason
}

// buildID is a UUID, since the SDKs parse it.
func buildID(templateID string) string {
	sum := sha256.Sum256([]byte(templateID))
	return fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16])
}

func (b *build) running() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.state == building
}

func (b *build) start() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.state != waiting {
		return api.Errorf(http.StatusConflict, "this build has been started already")
	}
	b.state = building
	return nil
}

func (b *build) finish(why *reason) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.state, b.reason = ready, why; why != nil {
		b.state = failed
	}
}

func (b *build) logf(format string, args ...any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.logSize > maxLog {
		return
	}
	entry := logEntry{time.Now().UTC(), "info", strings.TrimSpace(fmt.Sprintf(format, args...))}
	if b.logSize += len(entry.Message) + entryCost; b.logSize > maxLog {
		entry.Level, entry.Message = "warn", "the log ends here, at its limit of 1 MiB"
	}
	b.log = append(b.log, entry)
}

// status gives the log from offset on. An SDK asks again until it gets none.
func (b *build) status(offset int) status {
	b.mu.Lock()
	defer b.mu.Unlock()
	rest := b.log[min(offset, len(b.log)):]
	s := status{TemplateID: b.name, BuildID: buildID(b.id), Status: b.state, Reason: b.reason, Logs: []string{}}
	s.LogEntries = append([]logEntry{}, rest[:min(len(rest), maxPage)]...)
	for _, entry := range s.LogEntries {
		s.Logs = append(s.Logs, entry.Message)
	}
	return s
}
