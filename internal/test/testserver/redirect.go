package testserver

import (
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"
)

// FollowRedirects makes reads that the server sends elsewhere meet the faults
// too, at a second address. Call it before the first request.
func (p *ProxyServer) FollowRedirects(t testing.TB) {
	var targets sync.Map // host: its forwarder
	relay := p.listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		host, path, _ := strings.Cut(r.URL.Path[1:], "/")
		r.URL.Path = "/" + path
		if target, ok := targets.Load(host); ok {
			p.pass(w, r, target.(http.Handler))
		}
	}))
	direct := p.upstream
	p.upstream = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		direct.ServeHTTP(redirector{w, func(to *url.URL) string {
			if _, known := targets.Load(to.Host); !known {
				targets.Store(to.Host, forwarder(t, "http://"+to.Host))
			}
			return relay + "/" + to.Host + to.RequestURI()
		}}, r)
	})
}

// redirector changes where a redirect leads.
type redirector struct {
	http.ResponseWriter
	rewrite func(*url.URL) string
}

func (w redirector) WriteHeader(status int) {
	if to, err := url.Parse(w.Header().Get("Location")); err == nil && status == http.StatusTemporaryRedirect {
		w.Header().Set("Location", w.rewrite(to))
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w redirector) Unwrap() http.ResponseWriter { return w.ResponseWriter }
