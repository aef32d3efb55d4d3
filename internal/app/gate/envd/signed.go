package envd

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
)

var errSignature = api.Errorf(http.StatusUnauthorized, "invalid signature")

// sign returns the signature that an SDK makes for a query, with a sandbox's token.
func sign(query url.Values, operation, token string) string {
	parts := []string{query.Get("path"), operation, query.Get("username"), token}
	if expiry := query.Get("signature_expiration"); expiry != "" {
		parts = append(parts, expiry)
	}
	sum := sha256.Sum256([]byte(strings.Join(parts, ":")))
	return "v1_" + base64.RawStdEncoding.EncodeToString(sum[:])
}

// IsSigned reports whether a request is for a signed URL.
func IsSigned(r *http.Request) bool {
	return r.URL.Path == "/files" && r.URL.Query().Has("signature") && r.Header.Get(accessHeader) == ""
}

// Signer finds the sandbox whose token signed the query of a request.
func Signer(records []service.Record, method string, query url.Values) (service.Record, bool) {
	operation := "read"
	if method == http.MethodPost {
		operation = "write"
	}
	given := strings.ReplaceAll(query.Get("signature"), " ", "+") // of a URL that was not escaped
	i := slices.IndexFunc(records, func(r service.Record) bool { return same(given, sign(query, operation, r.AccessToken)) })
	// With a colon in the user, one signature would serve for other paths and rights.
	if i < 0 || strings.Contains(query.Get("username"), ":") {
		return service.Record{}, false
	}
	return records[i], true
}

// signed serves a URL that may name no sandbox, which is then the one whose token signed it.
func (s *server) signed(w http.ResponseWriter, r *http.Request, id string) error {
	// These URLs are made to be handed to browsers, and no cookie adds to their rights.
	w.Header().Set("Access-Control-Allow-Origin", "*")
	if r.Method == http.MethodOptions {
		w.Header().Set("Access-Control-Allow-Headers", "*")
		return api.Reply(w, http.StatusNoContent, nil)
	}
	query := r.URL.Query()
	record, ok := Signer(s.service.Records(), r.Method, query)
	if !ok || id != "" && id != record.ID {
		return errSignature
	}
	if text := query.Get("signature_expiration"); text != "" {
		if expiry, err := strconv.ParseInt(text, 10, 64); err != nil || expiry < time.Now().Unix() {
			return api.Errorf(http.StatusUnauthorized, "signature is already expired")
		}
	}
	r, err := s.enter(r, record, s.router.AdmitVisitor)
	if errors.Is(err, errGone) {
		return errSignature // as it will be once the record is gone
	} else if err != nil {
		return err
	}
	return transfer(w, r)
}
