// Package inject sets headers on a guest's requests, so that it can use a
// credential without holding it. It opens no connection of its own.
package inject

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// Limits of one sandbox.
const (
	MaxRules = 256
	MaxValue = 16 << 10
	// maxRequests are under way at once. One connection may carry many.
	maxRequests = 512
)

// Source is where a header's value comes from. It is asked for each request.
type Source interface {
	// Value reports false while there is none, as after it has expired.
	Value() (string, bool)
}

// Rule sets one header on the requests to one server.
type Rule struct {
	// Host is a name or *.SUFFIX.
	Host   string
	Port   uint16
	Header string
	Source Source
}

// framing are the headers that say where a request goes, or where it ends.
var framing = []string{"Connection", "Content-Length", "Host", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}

// NewRule reads HOST[:PORT] and a header's name. The rule has no Source yet.
func NewRule(host, header string) (r Rule, err error) {
	if r.Host, r.Port, err = policy.ParseName(host); err != nil {
		return r, fmt.Errorf("host %.300q: %w", host, err)
	}
	if r.Port == policy.AnyPort {
		r.Port = 443
	}
	switch r.Header = http.CanonicalHeaderKey(header); {
	case !httpguts.ValidHeaderFieldName(header) || len(header) > 256:
		// Not quoted: "Authorization: Bearer TOKEN" is a likely slip.
		return r, errors.New("header= takes only a header's name, such as Authorization")
	case slices.Contains(framing, r.Header):
		return r, fmt.Errorf("%s belongs to HTTP itself, and cannot be set", r.Header)
	}
	return r, nil
}

// CheckValue never quotes the value.
func CheckValue(value string) error {
	switch {
	case len(value) > MaxValue:
		return errors.New("the value is larger than 16 KiB")
	case !httpguts.ValidHeaderFieldValue(value):
		return errors.New("the value has a line break or a control character, which a header cannot hold")
	}
	return nil
}

func (r Rule) wild() bool { return strings.HasPrefix(r.Host, "*") }

func (r Rule) matches(name string, port uint16) bool {
	return r.Port == port && (r.Host == name || r.wild() && strings.HasSuffix(name, r.Host[1:]))
}

// Injector is one sandbox's rules. The zero Injector has none. It is safe for concurrent use.
type Injector struct {
	// Roots verify servers. The default is the host's.
	Roots *x509.CertPool

	current  atomic.Pointer[ruleSet]
	requests atomic.Int32
}

type ruleSet struct {
	rules       []Rule
	authorities Authorities
}

// Set replaces the rules, from the next request on. authorities must cover them.
func (in *Injector) Set(rules []Rule, authorities Authorities) {
	rules = slices.Clone(rules)
	// Where two rules set one header, the narrower comes last, and wins.
	slices.SortStableFunc(rules, func(a, b Rule) int {
		return len(strings.TrimPrefix(a.Host, "*")) - len(strings.TrimPrefix(b.Host, "*"))
	})
	in.current.Store(&ruleSet{rules, authorities})
}

// Covers reports whether a server's requests get a header.
func (in *Injector) Covers(name string, port uint16) bool { return len(in.rulesFor(name, port)) > 0 }

func (in *Injector) rulesFor(name string, port uint16) (rules []Rule) {
	if set := in.current.Load(); set != nil {
		for _, r := range set.rules {
			if r.matches(name, port) {
				rules = append(rules, r)
			}
		}
	}
	return rules
}

// Text makes a header's value of what a file, a variable or a command gave.
func Text(prefix string, fetched []byte) (string, error) {
	value := strings.TrimSpace(string(textfile.Normalize(fetched)))
	if value == "" {
		return "", errors.New("the value is empty")
	}
	return prefix + value, CheckValue(prefix + value)
}
