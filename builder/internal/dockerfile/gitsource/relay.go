package gitsource

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/moby/buildkit/util/gitutil"

	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

// tokenHeader keeps this machine's other users from a relay's credentials.
const tokenHeader = "Relay-Token"

// relay stands for one remote, on loopback.
type relay struct {
	*Client
	remote     *gitutil.GitURL
	url, token string
	close      func()

	mu  sync.Mutex
	err error
	// base is where an HTTP remote is, after any redirect, and auth what it is sent.
	base *url.URL
	auth string
}

func (c *Client) startRelay(ctx context.Context, remote *gitutil.GitURL, auth string) (*relay, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	r := &relay{Client: c, remote: remote, token: rand.Text(), close: cancel, auth: auth}
	if remote.Scheme == gitutil.SSHProtocol || remote.Scheme == gitutil.GitProtocol {
		r.url = "git://" + listener.Addr().String() + "/" + r.token
		go r.serveStreams(ctx, listener)
		return r, nil
	}
	r.url, r.base = "http://"+listener.Addr().String(), &url.URL{Scheme: remote.Scheme, Host: remote.Host, Path: remote.Path}
	server := &http.Server{Handler: r, ReadHeaderTimeout: time.Minute, BaseContext: func(net.Listener) context.Context { return ctx }}
	go server.Serve(listener) //nolint:errcheck // it ends with the listener
	return r, nil
}

// fail keeps the first reason. One that is no refusal may pass.
func (r *relay) fail(err error) {
	if !errors.Is(err, ErrRefused) {
		err = errkind.Mark(err, errkind.ErrTemporary)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err = cmp.Or(r.err, err)
}

func (r *relay) failure() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.err
}

// authorization is the header for remote. A secret that names no host is for that of s alone.
func (c *Client) authorization(remote *gitutil.GitURL, s *Source) string {
	basic := func(user, password string) string {
		return "Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
	}
	suffixes := []string{"." + hostname(remote)}
	if remote.Scheme == s.remote.Scheme && remote.Host == s.remote.Host {
		suffixes = append(suffixes, "")
	} else if remote.Scheme == gitutil.HTTPProtocol {
		suffixes = nil // a submodule must not have a secret sent in the clear
	}
	for _, suffix := range suffixes {
		if header, ok := c.Secrets["GIT_AUTH_HEADER"+suffix]; ok {
			return strings.TrimSpace(string(header))
		}
		if token, ok := c.Secrets["GIT_AUTH_TOKEN"+suffix]; ok {
			return basic("x-access-token", strings.TrimSpace(string(token)))
		}
	}
	if remote.User == nil {
		return ""
	}
	password, _ := remote.User.Password()
	return basic(remote.User.Username(), password)
}

func (r *relay) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	if in.Header.Get(tokenHeader) != r.token {
		w.WriteHeader(http.StatusForbidden)
		return
	}
	response, err := r.forward(in)
	if err != nil {
		if in.Context().Err() == nil {
			r.fail(err)
		}
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	defer response.Body.Close()
	for _, name := range []string{"Content-Type", "Content-Encoding"} {
		w.Header()[name] = response.Header[name]
	}
	w.WriteHeader(response.StatusCode)
	if _, err := io.Copy(w, response.Body); errors.Is(err, io.ErrUnexpectedEOF) {
		r.fail(err)
	}
}

func (r *relay) forward(in *http.Request) (*http.Response, error) {
	r.mu.Lock()
	target, auth := r.base.JoinPath(in.URL.Path), r.auth
	r.mu.Unlock()
	target.RawQuery = in.URL.RawQuery
	out, err := http.NewRequestWithContext(in.Context(), in.Method, target.String(), in.Body)
	if err != nil {
		return nil, refusedf("%w", err)
	}
	out.Header, out.ContentLength = in.Header.Clone(), in.ContentLength
	if out.Header.Del(tokenHeader); auth != "" {
		out.Header.Set("Authorization", auth)
	}
	response, err := r.HTTP.Do(out)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	switch status, last := response.StatusCode, response.Request; {
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		err = refusedf("the server answered %d %s: check the address, and for a private repository pass --secret id=GIT_AUTH_TOKEN,env=NAME", status, http.StatusText(status))
	case status == http.StatusTooManyRequests || status >= http.StatusInternalServerError:
		err = errors.New("the server answered " + http.StatusText(status))
	case in.URL.Path == "/info/refs": // as git does, follow the first redirect from then on
		r.mu.Lock()
		r.base = &url.URL{Scheme: last.URL.Scheme, Host: last.URL.Host, Path: strings.TrimSuffix(last.URL.Path, in.URL.Path)}
		r.auth = last.Header.Get("Authorization")
		r.mu.Unlock()
	}
	if err != nil {
		response.Body.Close()
	}
	return response, err
}

func hostname(remote *gitutil.GitURL) string { return (&url.URL{Host: remote.Host}).Hostname() }

// address spells remote with no credentials.
func address(remote *gitutil.GitURL) string {
	u := url.URL{Scheme: remote.Scheme, Host: remote.Host, Path: remote.Path}
	if remote.Scheme != gitutil.SSHProtocol {
		return u.String()
	}
	if u.User = url.User(sshUser(remote)); !strings.HasPrefix(u.Path, "/") {
		return sshUser(remote) + "@" + u.Host + ":" + u.Path
	}
	return u.String()
}
