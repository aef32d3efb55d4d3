// Package ocistore keeps a repository in an OCI registry. It takes credentials
// and the token exchange from go-containerregistry, whose client has no range
// reads and starts with a ping.
package ocistore

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const maxRedirects = 10

// Store is a repository in a registry.
type Store struct {
	client *httpx.Client
	base   url.URL // ends in /v2/REPO/
	repo   string
	auth   *authorizer
	// locations has the URL that a blob's reads were last redirected to.
	locations sync.Map
	known     memory
	writing   atomic.Bool
	// skew is how far the registry's clock is ahead of ours.
	skew atomic.Int64
}

var _ backend.Backend = (*Store)(nil)

// New returns the repository repo at host. On loopback, or with plain, it does
// without TLS.
func New(client *httpx.Client, host, repo string, plain bool) (*Store, error) {
	registry, err := name.NewRegistry(host)
	if err != nil {
		return nil, err
	}
	if registry.RegistryStr() == name.DefaultRegistry && !strings.Contains(repo, "/") {
		repo = "library/" + repo
	}
	s := &Store{client: client, repo: repo, base: url.URL{Scheme: "https", Host: registry.RegistryStr(), Path: "/v2/" + repo + "/"}}
	if addr, _ := netip.ParseAddr(s.base.Hostname()); plain || addr.IsLoopback() || s.base.Hostname() == "localhost" {
		s.base.Scheme = "http"
	}
	s.auth = &authorizer{client: client, repo: registry.Repo(repo), plain: s.base.Scheme == "http"}
	s.auth.need(scope(repo, "pull"))
	return s, nil
}

// WillWrite asks for the right to push from the first request on. To a token
// that may only pull, some registries deny that a new repository is empty.
func (s *Store) WillWrite() {
	s.writing.Store(true)
	s.auth.need(scope(s.repo, "pull,push"))
}

// Now is the time by the registry's clock, to a second, once it has answered a request.
func (s *Store) Now() time.Time { return time.Now().Add(time.Duration(s.skew.Load())) }

func (s *Store) request(method, path string) *httpx.Request {
	u := s.base
	u.Path += path
	return httpx.NewRequest(method, &u)
}

func (s *Store) isRegistry(u *url.URL) bool {
	port := map[string]string{"http": ":80", "https": ":443"}[u.Scheme]
	return u.Scheme == s.base.Scheme && strings.EqualFold(strings.TrimSuffix(u.Host, port), strings.TrimSuffix(s.base.Host, port))
}

// do returns a response that succeeded, after any redirects.
func (s *Store) do(ctx context.Context, req *httpx.Request) (*http.Response, error) {
	hop := *req
	for range maxRedirects {
		resp, err := s.send(ctx, &hop)
		if err != nil || httpx.Succeeded(resp) {
			return resp, err
		}
		if resp.StatusCode/100 != 3 {
			return nil, s.refusal(resp)
		}
		httpx.Drain(resp)
		if hop.URL, err = s.location(resp); err != nil {
			return nil, err
		}
		if hop.Method == http.MethodHead { // the new URL may be signed for GET alone
			hop.Method, hop.Header = http.MethodGet, hop.Header.Clone()
			hop.SetRange(0, 1)
		}
	}
	return nil, fmt.Errorf("the registry redirects more than %d times", maxRedirects)
}

// call is do for a request whose answer is all in its headers.
func (s *Store) call(ctx context.Context, req *httpx.Request) (http.Response, error) {
	resp, err := s.do(ctx, req) //nolint:bodyclose // Drain closes it
	if err != nil {
		return http.Response{}, err
	}
	httpx.Drain(resp)
	return *resp, nil
}

// send makes one request, and again if the registry first wants credentials.
// No other server gets those.
func (s *Store) send(ctx context.Context, req *httpx.Request) (*http.Response, error) {
	if !s.isRegistry(req.URL) {
		return s.client.Do(ctx, req, nil)
	}
	for sent := 1; ; sent++ {
		header, err := s.auth.header(ctx)
		if err != nil {
			return nil, err
		}
		resp, err := s.client.Do(ctx, req, func(r *http.Request) {
			if header != "" {
				r.Header.Set("Authorization", header)
			}
		})
		if err == nil {
			s.skew.Store(int64(time.Until(httpx.Now(resp))))
		}
		if err != nil || resp.StatusCode != http.StatusUnauthorized || sent == maxChallenges || !s.auth.challenged(resp, header) {
			return resp, err
		}
		httpx.Drain(resp)
	}
}

// location is where a response sends us next.
func (s *Store) location(resp *http.Response) (*url.URL, error) {
	u, err := resp.Location()
	if err != nil {
		return nil, fmt.Errorf("the registry's answer (HTTP %d) has no valid Location", resp.StatusCode)
	}
	return u, s.checkTarget(u)
}

func (s *Store) checkTarget(u *url.URL) error {
	if u.Scheme != "https" && u.Scheme != s.base.Scheme {
		return fmt.Errorf("the registry sends us to %s://%s, which has no TLS", u.Scheme, u.Host)
	}
	if addr, _ := netip.ParseAddr(u.Hostname()); addr.Unmap().IsLinkLocalUnicast() && !s.isRegistry(u) {
		return fmt.Errorf("the registry sends us to the link-local address %s", addr)
	}
	return nil
}

func (s *Store) refusal(resp *http.Response) error {
	code, message := reason(httpx.Drain(resp))
	status := &httpx.StatusError{Status: resp.StatusCode, Code: code, Message: message}
	err := httpx.Refusal(resp, code, message)
	switch denied := errors.Is(err, backend.ErrDenied); {
	case denied && !s.isRegistry(resp.Request.URL): // a signed URL has expired
		return backend.Temporary(status)
	case denied:
		return fmt.Errorf("%w (%s)", err, s.auth.advice())
	case resp.Request.Method == http.MethodPut &&
		(code == "DIGEST_INVALID" || code == "BLOB_UPLOAD_UNKNOWN" || code == "BLOB_UPLOAD_INVALID" || code == "MANIFEST_BLOB_UNKNOWN"):
		return backend.Temporary(status)
	case resp.StatusCode == http.StatusNotFound && (resp.Request.Method == http.MethodPost || resp.Request.Method == http.MethodPut):
		return fmt.Errorf("%w (this registry may need the repository to be created first)", status)
	}
	return err
}

// reason reads an error's body. Some registries say what is wrong only in its detail.
func reason(body []byte) (code, message string) {
	var answer struct {
		Errors []struct {
			Code, Message string
			Detail        any
		}
	}
	if json.Unmarshal(body, &answer) != nil {
		return "", ""
	}
	var reasons []string
	for _, e := range answer.Errors {
		text := e.Message
		if detail, isText := e.Detail.(string); isText && detail != "" && detail != text {
			text += ": " + detail
		} else if detail, _ := json.Marshal(e.Detail); !isText && e.Detail != nil && len(detail) > len("{}") {
			text += ": " + string(detail)
		}
		code, reasons = cmp.Or(code, e.Code), append(reasons, text)
	}
	return code, strings.Join(reasons, "; ")
}
