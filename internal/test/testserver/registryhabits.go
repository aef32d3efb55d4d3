package testserver

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

func peekBody(r *http.Request) []byte {
	body, _ := io.ReadAll(r.Body) // the server sees a short one too
	r.Body = io.NopCloser(bytes.NewReader(body))
	return body
}

// CreatesOnPush is Quay's: a repository denies everything until a token to push to it is asked for.
func CreatesOnPush() Habit {
	var created sync.Map
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path == "/token" {
			for _, scope := range r.URL.Query()["scope"] {
				if parts := strings.Split(scope, ":"); len(parts) == 3 && strings.Contains(parts[2], "push") {
					created.Store(parts[1], true)
				}
			}
			fmt.Fprint(w, `{"token":"granted"}`)
			return true
		}
		repo, _, _ := strings.Cut(rightFor(r), ":")
		if _, exists := created.Load(repo); exists && r.Header.Get("Authorization") != "" {
			return false
		}
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="test"`, r.Host))
		return refuse(w, r, http.StatusUnauthorized, "UNAUTHORIZED", "no such repository, or no access")
	})
}

// ListedTypesOnly is hosted GitLab's, which gives its reason only as a detail.
func ListedTypesOnly() Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		var m ocispec.Manifest
		if r.Method != http.MethodPut || !strings.Contains(r.URL.Path, "/manifests/") || json.Unmarshal(peekBody(r), &m) != nil || m.ArtifactType == "" {
			return false
		}
		body := fmt.Sprintf(`{"errors":[{"code":"MANIFEST_INVALID","message":"manifest invalid","detail":"unknown media type: %s"}]}`, m.ArtifactType)
		http.Error(w, body, http.StatusBadRequest)
		return true
	})
}

// DeletesNothing is GHCR's.
func DeletesNothing() Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Method == http.MethodDelete && refuse(w, r, http.StatusMethodNotAllowed, "UNSUPPORTED", "no deletion here")
	})
}

// DeletesOnlyUntagged refuses, with status, to delete a manifest that has a tag.
// With byTag it deletes tags, as Google's registry does. Docker Hub does not.
func DeletesOnlyUntagged(status int, byTag bool) Habit {
	return func(server http.Handler) http.Handler {
		return &untaggedOnly{server: server, status: status, byTag: byTag, tags: map[string]map[string]string{}}
	}
}

// untaggedOnly keeps the true list of tags, since the server behind it may not delete any.
type untaggedOnly struct {
	server http.Handler
	status int
	byTag  bool

	mu   sync.Mutex
	tags map[string]map[string]string // by repository: each one's digest
}

func (u *untaggedOnly) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	repo, name, isManifest := strings.Cut(r.URL.Path, "/manifests/")
	repo, isList := strings.CutSuffix(repo, "/tags/list")
	if !isManifest && !isList {
		u.server.ServeHTTP(w, r)
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.tags[repo] == nil {
		u.tags[repo] = map[string]string{}
	}
	switch tags, isTag := u.tags[repo], !strings.Contains(name, ":"); {
	case isList:
		_ = json.NewEncoder(w).Encode(map[string]any{"tags": slices.Sorted(maps.Keys(tags))}) // the client may have gone
	case r.Method == http.MethodDelete && isTag && u.byTag:
		delete(tags, name)
		w.WriteHeader(http.StatusAccepted)
	case r.Method == http.MethodDelete && isTag:
		refuse(w, r, http.StatusMethodNotAllowed, "UNSUPPORTED", "delete by digest")
	case r.Method == http.MethodDelete && slices.Contains(slices.Collect(maps.Values(tags)), name):
		refuse(w, r, u.status, "DENIED", "a tag still names the manifest")
	case isTag && r.Method != http.MethodPut && tags[name] == "":
		refuse(w, r, http.StatusNotFound, "MANIFEST_UNKNOWN", "")
	default:
		if isTag && r.Method == http.MethodPut {
			tags[name] = string(digest.FromBytes(peekBody(r)))
		}
		u.server.ServeHTTP(w, r)
	}
}

// ReferrersAPI lists the manifests that were put with a subject, one a page.
func ReferrersAPI() Habit {
	var mu sync.Mutex
	referrers := map[string][]ocispec.Descriptor{} // by the URL's path
	return func(server http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			var m ocispec.Manifest
			if repo, _, ok := strings.Cut(r.URL.Path, "/manifests/"); ok && r.Method == http.MethodPut {
				if body := peekBody(r); json.Unmarshal(body, &m) == nil && m.Subject != nil {
					path := repo + "/referrers/" + string(m.Subject.Digest)
					referrers[path] = append(referrers[path], ocispec.Descriptor{
						MediaType: m.MediaType, ArtifactType: m.ArtifactType, Digest: digest.FromBytes(body), Size: int64(len(body)),
					})
				}
			}
			if !strings.Contains(r.URL.Path, "/referrers/") {
				server.ServeHTTP(w, r)
				return
			}
			page, _ := strconv.Atoi(r.URL.Query().Get("page"))
			rest := referrers[r.URL.Path][page:]
			if len(rest) > 1 {
				w.Header().Set("Link", fmt.Sprintf(`<%s?page=%d>; rel="next"`, r.URL.Path, page+1))
			}
			_ = json.NewEncoder(w).Encode(ocispec.Index{Manifests: rest[:min(1, len(rest))]}) // the client may have gone
		})
	}
}
