package egress

import (
	"encoding/json"
	"io"
	"sync"
	"time"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// auditBudget is how much of the log records every decision. As much again
// is kept for destinations that are allowed for the first time after that.
const auditBudget = 16 << 20

const auditVersion = 1

// subject is what a decision is about.
type subject struct {
	Protocol string `json:"protocol,omitempty"` // dns, tcp, udp, icmp, ip, tls or http
	Name     string `json:"name,omitempty"`
	Address  string `json:"address,omitempty"`
	Port     uint16 `json:"port,omitempty"`
}

// record is one line of the audit log.
type record struct {
	Version  int       `json:"version"`
	Time     time.Time `json:"time"`
	Sandbox  string    `json:"sandbox,omitempty"`
	Decision string    `json:"decision"` // allow, deny, or note for a line about the log
	subject
	Reason  string `json:"reason"`
	Omitted int64  `json:"omitted,omitempty"`
}

// auditLog is bounded, yet a guest cannot flood it to hide where it went: what
// cannot be recorded is not allowed.
type auditLog struct {
	out     io.Writer
	sandbox string
	budget  int

	mu      sync.Mutex
	written int
	seen    map[subject]bool // allowed since the budget ran out; nil until then
	omitted int64
}

// admit records v, and reports whether the guest may go ahead.
func (l *auditLog) admit(s subject, v policy.Verdict) bool {
	if l.out == nil {
		return v.Allowed
	}
	s.Name = s.Name[:min(len(s.Name), 255)]
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.written >= l.budget && l.seen == nil {
		l.seen = map[subject]bool{}
		l.write(record{Decision: "note", Reason: "the log is full: from here on, only newly allowed destinations are recorded"})
	}
	if l.seen != nil && (!v.Allowed || l.seen[s] || l.written >= 2*l.budget) {
		l.omitted++
		return v.Allowed && l.seen[s]
	}
	r := record{Decision: "deny", subject: s, Reason: v.Reason}
	if v.Allowed {
		r.Decision = "allow"
	}
	if !l.write(r) {
		return false
	}
	if l.seen != nil {
		l.seen[s] = true
	}
	return v.Allowed
}

// finish says how many decisions were left out.
func (l *auditLog) finish() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.omitted > 0 {
		l.write(record{Decision: "note", Reason: "decisions left out of the full log", Omitted: l.omitted})
	}
}

// write makes one Write call for each line, so that sandboxes can share a file.
func (l *auditLog) write(r record) bool {
	r.Version, r.Time, r.Sandbox = auditVersion, time.Now().UTC(), l.sandbox
	line, err := json.Marshal(r)
	if err != nil {
		return false
	}
	n, err := l.out.Write(append(line, '\n'))
	l.written += n
	return err == nil
}
