package builds

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
	"github.com/sbxkit/sbxkit/internal/base/atomicfile"
	"github.com/sbxkit/sbxkit/internal/base/units"
)

const (
	maxUpload = 4 * units.GiB
	// maxUploads bounds a tenant's files, however small they are.
	maxUploads = 4096
	urlLife    = time.Hour
	// uploadLife is from the last time that an upload was asked about.
	uploadLife = 24 * time.Hour
)

// validHash is the caller's own name for an upload. It is of the files and not of the
// tar, so it cannot be checked, and no other tenant's build takes its word.
var validHash = regexp.MustCompile(`^[0-9a-f]{64}$`)

func (b *Builds) signature(tenant, hash, expires string) string {
	mac := hmac.New(sha256.New, b.urlKey)
	fmt.Fprintf(mac, "%q %q %q", tenant, hash, expires)
	return hex.EncodeToString(mac.Sum(nil))
}

// hasUpload also keeps it from expiring.
func (b *Builds) hasUpload(t *tenant.Tenant, hash string) bool {
	return os.Chtimes(filepath.Join(b.uploadsDir(t.ID), hash), time.Time{}, time.Now()) == nil
}

func (b *Builds) offerUpload(w http.ResponseWriter, r *http.Request, t *tenant.Tenant) error {
	hash, expires, scheme := r.PathValue("hash"), strconv.FormatInt(time.Now().Add(urlLife).Unix(), 10), "http"
	if !validHash.MatchString(hash) {
		return badRequest("the files' hash is 64 lower-case hex digits")
	}
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		scheme = "https"
	}
	return api.Reply(w, http.StatusCreated, map[string]any{
		"present": b.hasUpload(t, hash),
		"url":     fmt.Sprintf("%s://%s/uploads/%s/%s?expires=%s&signature=%s", scheme, r.Host, t.ID, hash, expires, b.signature(t.ID, hash, expires)),
	})
}

// upload keeps a tar as it is. The host never unpacks it into its own directories.
func (b *Builds) upload(w http.ResponseWriter, r *http.Request, router *api.Router) error {
	owner, hash, query := r.PathValue("tenant"), r.PathValue("hash"), r.URL.Query()
	refused := api.Errorf(http.StatusUnauthorized, "this URL is not valid, or has expired: ask for another")
	expires, _ := strconv.ParseInt(query.Get("expires"), 10, 64) // only ours are signed
	if !hmac.Equal([]byte(query.Get("signature")), []byte(b.signature(owner, hash, query.Get("expires")))) || time.Now().Unix() > expires {
		return refused
	}
	t, err := router.Admit(r, owner)
	switch {
	case errors.Is(err, tenant.ErrUnknown):
		return refused
	case err != nil:
		return err
	case r.ContentLength < 0:
		return api.Errorf(http.StatusLengthRequired, "an upload needs a Content-Length")
	case r.ContentLength > maxUpload:
		return &http.MaxBytesError{Limit: maxUpload}
	}
	b.expect(owner, r.ContentLength)
	defer b.expect(owner, -r.ContentLength)
	if err := b.Service.CheckStored(t, 0); err != nil {
		return err
	}
	dir := b.uploadsDir(owner)
	if files, _ := os.ReadDir(dir); len(files) >= maxUploads {
		return tenant.OverLimit("this key has %d uploads, which is the limit: they expire after a day without use", len(files))
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	err = atomicfile.Write(filepath.Join(dir, hash), func(f *os.File) error {
		_, err := io.Copy(f, api.Stream(w, r))
		if errors.Is(err, io.ErrUnexpectedEOF) {
			return api.BodyError(err)
		}
		return err
	})
	if err != nil {
		return err
	}
	return api.Reply(w, http.StatusOK, nil)
}

func (b *Builds) expect(tenant string, bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.arriving[tenant] += bytes
}

// uploaded counts towards what a tenant stores.
func (b *Builds) uploaded(tenant string) int64 {
	kept := diskUse(b.uploadsDir(tenant))
	b.mu.Lock()
	defer b.mu.Unlock()
	return kept + b.arriving[tenant]
}

func (b *Builds) expireUploads(tenant string) {
	files, _ := os.ReadDir(b.uploadsDir(tenant)) // it may have none
	for _, file := range files {
		if info, err := file.Info(); err == nil && time.Since(info.ModTime()) > uploadLife {
			b.removeAll(filepath.Join(b.uploadsDir(tenant), file.Name()))
		}
	}
}
