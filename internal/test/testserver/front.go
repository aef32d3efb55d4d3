package testserver

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"
)

// User is the name that goes with RegistryOptions.Password.
const User = "builder"

// front makes a registry behave as hosted ones do. The registry's own token
// check will not serve: it allows a minute's leeway.
type front struct {
	RegistryOptions
	registry http.Handler
	cdnURL   string
	grants   sync.Map // token or URL signature: grant
}

type grant struct {
	expires time.Time
	rights  map[string]bool // "repo:action", or a blob's path
}

func newFront(t testing.TB, upstream string, opts RegistryOptions) *front {
	f := &front{RegistryOptions: opts, registry: forwarder(t, upstream)}
	cdn := httptest.NewServer(http.HandlerFunc(f.serveSigned))
	t.Cleanup(cdn.Close)
	f.cdnURL = cdn.URL
	return f
}

func (f *front) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	isRead := r.Method == http.MethodGet || r.Method == http.MethodHead
	switch {
	case r.URL.Path == "/token":
		f.serveToken(w, r)
	case !f.admit(w, r):
	case f.MaxBlobSize > 0 && r.ContentLength > f.MaxBlobSize:
		http.Error(w, "blob too large", http.StatusRequestEntityTooLarge)
	case f.RedirectLife > 0 && isRead && strings.Contains(r.URL.Path, "/blobs/sha256:"):
		signature := f.grant(f.RedirectLife, map[string]bool{r.URL.Path: true})
		http.Redirect(w, r, f.cdnURL+r.URL.Path+"?signature="+signature, http.StatusTemporaryRedirect)
	default:
		f.registry.ServeHTTP(w, r)
	}
}

func (f *front) grant(life time.Duration, rights map[string]bool) string {
	key := rand.Text()
	f.grants.Store(key, grant{time.Now().Add(life), rights})
	time.AfterFunc(life, func() { f.grants.Delete(key) })
	return key
}

func (f *front) granted(key, right string) bool {
	value, _ := f.grants.Load(key)
	g, _ := value.(grant)
	return time.Now().Before(g.expires) && (right == "" || g.rights[right])
}

func (f *front) knows(r *http.Request) bool {
	user, password, _ := r.BasicAuth()
	return f.Password == "" || user == User && password == f.Password
}

func (f *front) serveToken(w http.ResponseWriter, r *http.Request) {
	if !f.knows(r) {
		http.Error(w, "unknown user", http.StatusUnauthorized)
		return
	}
	rights := map[string]bool{}
	for _, scope := range r.URL.Query()["scope"] {
		repo, actions, _ := strings.Cut(strings.TrimPrefix(scope, "repository:"), ":")
		for action := range strings.SplitSeq(actions, ",") {
			rights[repo+":"+action] = true
		}
	}
	// A client that has gone needs no answer.
	_ = json.NewEncoder(w).Encode(map[string]any{"token": f.grant(f.TokenLife, rights), "expires_in": int(f.TokenLife.Seconds())})
}

// admit reports whether the request may go on, and challenges it if not.
func (f *front) admit(w http.ResponseWriter, r *http.Request) bool {
	challenge, admitted := `Basic realm="test"`, f.knows(r)
	if f.TokenLife > 0 {
		right := rightFor(r)
		admitted = f.granted(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), right)
		challenge = fmt.Sprintf(`Bearer realm="http://%s/token",service="test",scope="repository:%s"`, r.Host, right)
	}
	if !admitted {
		w.Header().Set("WWW-Authenticate", challenge)
		http.Error(w, `{"errors":[{"code":"UNAUTHORIZED","message":"authentication required"}]}`, http.StatusUnauthorized)
	}
	return admitted
}

func rightFor(r *http.Request) string {
	action := "push"
	switch r.Method {
	case http.MethodGet, http.MethodHead:
		action = "pull"
	case http.MethodDelete:
		action = "delete"
	}
	for _, kind := range []string{"/blobs/", "/manifests/", "/tags/", "/referrers/"} {
		if repo, _, ok := strings.Cut(strings.TrimPrefix(r.URL.Path, "/v2/"), kind); ok {
			return repo + ":" + action
		}
	}
	return ""
}

func (f *front) serveSigned(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.Header.Get("Authorization") != "":
		http.Error(w, "only one way of authorizing is allowed", http.StatusBadRequest)
	case r.Method != http.MethodGet || !f.granted(r.URL.Query().Get("signature"), r.URL.Path):
		http.Error(w, "the signature has expired, or is for another request", http.StatusForbidden)
	default:
		f.registry.ServeHTTP(w, r)
	}
}
