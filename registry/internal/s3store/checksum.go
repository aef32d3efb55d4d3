package s3store

import (
	"crypto/md5"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

// A bucket with Object Lock takes no upload without a checksum, and some
// servers take none with one. So each refusal moves us on to the next of these.
const (
	noChecksum = iota
	checksumSHA256
	checksumMD5 // which costs another reading of the body
)

func addChecksum(req *request, kind int32) error {
	const headerSHA256 = "X-Amz-Checksum-Sha256"
	if req.Body == nil || kind == noChecksum || req.Header.Get("Content-Md5") != "" {
		return nil
	}
	if kind == checksumSHA256 {
		sum, err := hex.DecodeString(req.Header.Get(headerPayloadHash))
		req.Header.Set(headerSHA256, base64.StdEncoding.EncodeToString(sum))
		return err
	}
	body, err := req.Body()
	if err != nil {
		return err
	}
	defer body.Close()
	sum := md5.New()
	if _, err := io.Copy(sum, body); err != nil {
		return err
	}
	req.Header.Del(headerSHA256)
	req.Header.Set("Content-Md5", base64.StdEncoding.EncodeToString(sum.Sum(nil)))
	return nil
}

// wantsOtherChecksum reports whether an upload was refused for the checksum that it had, or lacked.
func wantsOtherChecksum(err error) bool {
	refusal, ok := errors.AsType[*httpx.StatusError](err)
	if !ok || refusal.Status != http.StatusBadRequest && refusal.Status != http.StatusNotImplemented || errors.Is(err, backend.ErrTemporary) {
		return false
	}
	text := strings.ToLower(refusal.Code + " " + refusal.Message)
	return strings.Contains(text, "md5") || strings.Contains(text, "checksum")
}
