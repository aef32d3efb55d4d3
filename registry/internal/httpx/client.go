// Package httpx is the HTTP that the S3 and OCI stores share: one attempt at a
// request, ended if it stalls, with its faults sorted into temporary and lasting.
package httpx

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/internal/base/version"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
)

// Client makes requests. It follows no redirects.
type Client struct {
	transport *http.Transport
	proxy     string
	headers   http.Header
	stall     time.Duration
}

// transports has one for each proxy and set of CAs, so that stores share their connections.
var transports sync.Map

// New returns a client. With no proxy, it uses the environment's.
func New(proxy string, headers map[string]string, stall time.Duration) (*Client, error) {
	c := &Client{proxy: proxy, headers: http.Header{}, stall: stall}
	for name, value := range headers {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return nil, fmt.Errorf("header %q has a character that HTTP does not allow", name)
		}
		c.headers.Set(name, value)
	}
	transport, err := newTransport(proxy)
	if err != nil {
		return nil, err
	}
	shared, _ := transports.LoadOrStore(proxy, transport)
	c.transport = shared.(*http.Transport)
	return c, nil
}

// Trusting returns a client that trusts the CAs in a PEM file as well as the
// system's. With no file, it returns c.
func (c *Client) Trusting(file string) (*Client, error) {
	if file == "" {
		return c, nil
	}
	bundle, err := textfile.Read(file)
	if err != nil {
		return nil, err
	}
	key := [2]string{c.proxy, string(bundle)}
	shared, ok := transports.Load(key)
	if !ok {
		roots, err := x509.SystemCertPool()
		if err != nil {
			return nil, err
		}
		if !roots.AppendCertsFromPEM(bundle) {
			return nil, fmt.Errorf("%s holds no certificate in PEM form", file)
		}
		transport := c.transport.Clone()
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
		shared, _ = transports.LoadOrStore(key, transport)
	}
	trusting := *c
	trusting.transport = shared.(*http.Transport)
	return &trusting, nil
}

// Headers are the configured ones. The caller must not change them.
func (c *Client) Headers() http.Header { return c.headers }

// Proxy picks a request's proxy, for libraries that insist on their own transport.
func (c *Client) Proxy() func(*http.Request) (*url.URL, error) { return c.transport.Proxy }

// StallTimeout is how long a request may move no byte.
func (c *Client) StallTimeout() time.Duration { return c.stall }

func newTransport(proxy string) (*http.Transport, error) {
	t := &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		// Setting this turns HTTP/2 off. Parallel transfers are faster on their
		// own connections, and a retry after a stall gets a fresh one.
		DialContext:         (&net.Dialer{Timeout: 30 * time.Second}).DialContext,
		TLSHandshakeTimeout: 30 * time.Second,
		MaxIdleConnsPerHost: 64,
		IdleConnTimeout:     50 * time.Second,
		DisableCompression:  true,
	}
	if proxy == "" {
		return t, nil
	}
	if !strings.Contains(proxy, "://") {
		proxy = "http://" + proxy
	}
	u, err := url.Parse(proxy)
	if err != nil || u.Hostname() == "" || !slices.Contains([]string{"http", "https", "socks5", "socks5h"}, u.Scheme) {
		// Its text may hold a password.
		return nil, errors.New("the proxy must be a URL such as http://HOST:PORT or socks5://HOST:PORT")
	}
	t.Proxy = http.ProxyURL(u)
	return t, nil
}

// Request can be sent more than once.
type Request struct {
	Method string
	URL    *url.URL
	Header http.Header
	Body   backend.Opener // may be nil
	Size   int64          // of Body
}

// NewRequest returns a request with no body.
func NewRequest(method string, u *url.URL) *Request {
	return &Request{Method: method, URL: u, Header: http.Header{}}
}

// SetBytes makes data the body.
func (r *Request) SetBytes(data []byte) {
	r.Size = int64(len(data))
	r.Body = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
}

// Do sends r. A request to the store itself has authorize, and gets the
// configured headers; one to any other server has nil, and gets no secret. The
// body is no longer read once Do has returned.
func (c *Client) Do(ctx context.Context, r *Request, authorize func(*http.Request)) (*http.Response, error) {
	req := (&http.Request{Method: r.Method, URL: r.URL, Header: r.Header.Clone(), ContentLength: r.Size}).WithContext(ctx)
	if authorize != nil {
		authorize(req)
		// These come after the signature: the proxy that they are for may remove them.
		for name, values := range c.headers {
			if _, set := req.Header[name]; !set { // to nil, if authorize withholds it
				req.Header[name] = values
			}
		}
	}
	if r.Body != nil {
		var err error
		if req.Body, err = r.Body(); err != nil {
			return nil, err
		}
	}
	return c.RoundTrip(req)
}

// RoundTrip implements http.RoundTripper, for libraries that fetch credentials.
func (c *Client) RoundTrip(req *http.Request) (*http.Response, error) {
	dog := newWatchdog(req.Context(), c.stall)
	req = req.Clone(dog.ctx)
	if req.Header.Get("User-Agent") == "" {
		req.Header.Set("User-Agent", "sbxkit/"+version.String())
	}
	var sent *upload
	if req.Body != nil && req.Body != http.NoBody {
		sent = &upload{body: req.Body, dog: dog}
		req.Body = sent
	}
	resp, err := c.transport.RoundTrip(req)
	var sourceErr error
	if sent != nil {
		sourceErr = sent.finish()
	}
	dog.rest()
	if err == nil && sourceErr == nil {
		resp.Body = &download{body: resp.Body, dog: dog}
		return resp, nil
	}
	defer dog.end()
	if resp != nil {
		resp.Body.Close()
	}
	if sourceErr != nil {
		return nil, sourceErr
	}
	return nil, dog.explain(err)
}

// classify marks the faults of a network that may pass.
func classify(err error) error {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("%w (to trust a private CA, set SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE)", err)
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return fmt.Errorf("%w (if the server has no TLS, start its address with http://)", err)
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok && dns.IsNotFound {
		return err
	}
	// With the cause as text only, no caller takes a broken connection for io.EOF.
	return backend.Temporary(errors.New(err.Error()))
}
