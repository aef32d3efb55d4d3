package inject

import (
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"

	"github.com/sbxkit/sbxkit/internal/vm/egress/policy"
)

// handler follows no redirect: the guest does, on a connection that is judged anew.
func (s *session) handler(transport http.RoundTripper) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		busy := s.injector.requests.Add(1) > maxRequests
		defer s.injector.requests.Add(-1)
		headers, lacking := s.headers()
		switch {
		case busy:
			s.refuse(w, http.StatusServiceUnavailable, "too many requests are under way")
		case !s.isFor(r.Host):
			s.refuse(w, http.StatusMisdirectedRequest, "the HTTP Host is not the one that this connection is for")
		case strings.EqualFold(r.Method, http.MethodTrace) || strings.EqualFold(r.Method, "TRACK"):
			s.refuse(w, http.StatusMethodNotAllowed, "TRACE would echo an injected header")
		case strings.EqualFold(r.Method, http.MethodConnect) || r.URL.Opaque != "":
			s.refuse(w, http.StatusBadRequest, "a request with an injected header must be for a path")
		case lacking != "":
			s.refuse(w, http.StatusServiceUnavailable, "the value of "+lacking+" has expired")
		default:
			// Inside HTTP/2, requests would name hosts unseen.
			if strings.Contains(strings.ToLower(strings.Join(r.Header.Values("Upgrade"), ",")), "h2") {
				r.Header.Del("Upgrade")
			}
			w.Header()["Content-Type"], w.Header()["Date"] = nil, nil // the server's, or none
			_ = http.NewResponseController(w).EnableFullDuplex()      // HTTP/2 always is
			(&httputil.ReverseProxy{
				Rewrite: func(p *httputil.ProxyRequest) { s.rewrite(p, headers) }, Transport: transport, FlushInterval: -1, ErrorLog: silent,
				// An error may quote what the server sent, so the guest is not shown it.
				ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) {
					http.Error(w, "sbxkit: "+s.Name+" did not answer", http.StatusBadGateway)
				},
			}).ServeHTTP(w, r)
		}
	}
}

// headers returns what to set, or the name of one that has no value now.
func (s *session) headers() (set http.Header, lacking string) {
	set = http.Header{}
	for _, rule := range s.injector.rulesFor(s.Name, s.Port) {
		value, ok := rule.Source.Value()
		if !ok {
			return nil, rule.Header
		}
		set.Set(rule.Header, value)
	}
	return set, ""
}

func (s *session) isFor(host string) bool {
	named := url.URL{Host: host}
	name, _ := policy.CanonicalName(named.Hostname())
	return name == s.Name && (named.Port() == "" || named.Port() == strconv.Itoa(int(s.Port)))
}

func (s *session) rewrite(p *httputil.ProxyRequest, headers http.Header) {
	to := p.Out.URL
	to.Scheme, to.User, to.Host = "http", nil, net.JoinHostPort(s.Name, strconv.Itoa(int(s.Port)))
	if s.TLS {
		to.Scheme = "https"
	}
	// A reverse proxy drops these, but to the server we are the client itself.
	to.RawQuery = p.In.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, sent := p.In.Header[name]; sent {
			p.Out.Header[name] = values
		}
	}
	for name, values := range headers {
		p.Out.Header[name] = values
		p.Out.Trailer.Del(name)
	}
}

func (s *session) refuse(w http.ResponseWriter, status int, reason string) {
	s.Refused(reason)
	http.Error(w, "sbxkit: "+reason, status)
}
