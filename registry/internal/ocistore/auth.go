package ocistore

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const (
	// maxChallenges allows for a first token, a wider one, and one that expired.
	maxChallenges = 4
	maxScopes     = 16
	// defaultTokenLife is the token specification's.
	defaultTokenLife = 60
)

// authorizer holds the Authorization header. It has none until the registry
// asks, so an open registry costs no extra request.
type authorizer struct {
	client *httpx.Client
	repo   name.Repository
	plain  bool

	mu        sync.Mutex
	challenge *transport.Challenge
	scopes    []string
	value     string
	renewAt   time.Time
	anonymous bool
}

func scope(repo, actions string) string { return "repository:" + repo + ":" + actions }

// need adds to the scopes that tokens are asked for.
func (a *authorizer) need(scope string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.addScope(scope)
}

func (a *authorizer) addScope(scope string) {
	if !slices.Contains(a.scopes, scope) {
		// Some registries read only the first.
		a.scopes = slices.Insert(a.scopes[:min(len(a.scopes), maxScopes-1)], 0, scope)
		a.renewAt = time.Time{}
	}
}

// challenged notes that the header refused will not do, and reports whether
// the registry said what would.
func (a *authorizer) challenged(resp *http.Response, refused string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	var best *transport.Challenge
	for _, value := range resp.Header.Values("WWW-Authenticate") {
		if c := parseChallenge(value); c.Scheme == "bearer" || c.Scheme == "basic" && best == nil {
			best = c
		}
	}
	if best == nil {
		return false
	}
	best.Insecure, a.challenge = a.plain, best
	for scope := range strings.FieldsSeq(best.Parameters["scope"]) {
		a.addScope(scope)
	}
	if a.value == refused { // else another request has renewed it already
		a.renewAt = time.Time{}
	}
	return true
}

func (a *authorizer) header(ctx context.Context) (string, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.challenge == nil || time.Now().Before(a.renewAt) {
		return a.value, nil
	}
	began := time.Now()
	value, life, err := a.login(ctx)
	if err != nil {
		return "", err
	}
	// An upload that is refused has to be sent again, so renew early.
	a.value, a.renewAt = value, began.Add(life*3/4)
	return value, nil
}

// login reads the keychain each time: a credential helper's answers expire too.
func (a *authorizer) login(ctx context.Context) (header string, life time.Duration, err error) {
	authenticator, err := authn.Resolve(ctx, authn.DefaultKeychain, a.repo)
	var config *authn.AuthConfig
	if err == nil {
		config, err = authn.Authorization(ctx, authenticator)
	}
	if err != nil {
		return "", 0, fmt.Errorf("%w: reading Docker's credentials for %s: %w", backend.ErrDenied, a.repo.RegistryStr(), err)
	}
	a.anonymous = *config == authn.AuthConfig{}
	switch {
	case config.RegistryToken != "":
		return "Bearer " + config.RegistryToken, time.Hour, nil
	case a.challenge.Scheme == "basic" && a.anonymous:
		return "", time.Hour, nil
	case a.challenge.Scheme == "basic":
		return "Basic " + base64.StdEncoding.EncodeToString([]byte(config.Username+":"+config.Password)), time.Hour, nil
	}
	token, err := transport.Exchange(ctx, a.repo.Registry, authenticator, a.client, a.scopes, a.challenge)
	if err != nil {
		return "", 0, fmt.Errorf("getting a token: %w", a.explain(err, token))
	}
	value := cmp.Or(token.AccessToken, token.Token)
	if strings.ContainsFunc(value, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return "", 0, errGarbledToken
	}
	return "Bearer " + value, time.Duration(cmp.Or(token.ExpiresIn, defaultTokenLife)) * time.Second, nil
}

var errGarbledToken error = &backend.TemporaryError{Err: errors.New("the token server's answer is garbled")}

// explain sorts the errors of a token exchange.
func (a *authorizer) explain(err error, token *transport.Token) error {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		status := refusal.StatusCode
		if status == http.StatusNotFound { // not to be taken for a missing template
			return &httpx.StatusError{Status: status}
		}
		body, _ := json.Marshal(map[string]any{"errors": refusal.Errors}) // they came from JSON
		code, message := reason(body)
		if err = httpx.Refusal(&http.Response{StatusCode: status}, code, message); errors.Is(err, backend.ErrDenied) {
			return fmt.Errorf("%w (%s)", err, a.adviceLocked())
		}
		return err
	}
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return failure.Err
	}
	if token != nil || isJSONError(err) { // the library's message would quote the token
		return errGarbledToken
	}
	return err
}

func (a *authorizer) advice() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.adviceLocked()
}

func (a *authorizer) adviceLocked() string {
	if a.anonymous || a.challenge == nil {
		return "no credentials were sent: run docker login " + a.repo.RegistryStr()
	}
	return "check that the credentials from docker login " + a.repo.RegistryStr() + " are current and have this right"
}

// parseChallenge reads a WWW-Authenticate header of one challenge.
func parseChallenge(value string) *transport.Challenge {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(value), " ")
	c := &transport.Challenge{Scheme: strings.ToLower(scheme), Parameters: map[string]string{}}
	for rest != "" {
		var key, value string
		key, rest, _ = strings.Cut(strings.TrimLeft(rest, ", "), "=")
		if quoted, ok := strings.CutPrefix(rest, `"`); ok {
			value, rest, _ = strings.Cut(quoted, `"`)
		} else {
			value, rest, _ = strings.Cut(rest, ",")
		}
		c.Parameters[strings.ToLower(strings.TrimSpace(key))] = value
	}
	return c
}

func isJSONError(err error) bool {
	_, syntax := errors.AsType[*json.SyntaxError](err)
	_, kind := errors.AsType[*json.UnmarshalTypeError](err)
	return syntax || kind
}
