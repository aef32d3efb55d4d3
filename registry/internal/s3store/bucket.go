package s3store

import (
	"cmp"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7/pkg/s3utils"
	"github.com/minio/minio-go/v7/pkg/signer"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const (
	headerPayloadHash = "X-Amz-Content-Sha256"
	emptyPayloadHash  = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
	maxListPages      = 10_000
)

// bucket makes signed requests.
type bucket struct {
	client   *httpx.Client
	name     string
	endpoint url.URL // zero for AWS itself
	// region is a guess until the server corrects it, which saves asking first.
	region atomic.Pointer[string]
	keys   *keyring
}

func newBucket(client *httpx.Client, endpoint, name string) (*bucket, error) {
	profileRegion, profileEndpoint := profileSettings()
	b := &bucket{client: client, name: name, keys: &keyring{client: client}}
	b.region.Store(new(cmp.Or(os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION"), profileRegion, "us-east-1")))
	endpoint = cmp.Or(endpoint, os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), profileEndpoint)
	if endpoint == "" {
		return b, nil
	}
	u, err := url.Parse(strings.TrimRight(strings.TrimSpace(endpoint), "/"))
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, fmt.Errorf("the S3 endpoint %q (AWS_ENDPOINT_URL) must be a URL such as https://HOST:PORT", endpoint)
	}
	b.endpoint = url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}
	return b, nil
}

// request is one for a key, whose URL depends on the region.
type request struct {
	*httpx.Request
	key   string
	query url.Values
}

func newRequest(method, key string) *request {
	req := &request{Request: httpx.NewRequest(method, nil), key: key}
	req.Header.Set(headerPayloadHash, emptyPayloadHash)
	return req
}

func (b *bucket) url(req *request, region string) *url.URL {
	u, path := b.endpoint, "/"+b.name+"/"+req.key
	if u.Host == "" {
		u = url.URL{Scheme: "https", Host: "s3." + region + ".amazonaws.com"}
		if strings.HasPrefix(region, "cn-") {
			u.Host += ".cn"
		}
		if !strings.ContainsAny(b.name, "._") { // the certificate covers one label
			u.Host, path = b.name+"."+u.Host, "/"+req.key
		}
	}
	u.Path += path
	u.RawPath, u.RawQuery = s3utils.EncodePath(u.Path), s3utils.QueryEncode(req.query)
	return &u
}

// do returns a response that succeeded. It sends the request again at once when
// the answer is to use another region, or there are newer credentials.
func (b *bucket) do(ctx context.Context, req *request) (*http.Response, error) {
	for sent := 1; ; sent++ {
		keys, err := b.keys.get(ctx)
		if err != nil {
			return nil, err
		}
		region := *b.region.Load()
		req.URL = b.url(req, region)
		resp, err := b.client.Do(ctx, req.Request, func(r *http.Request) { sign(r, keys, region) })
		if err != nil || httpx.Succeeded(resp) {
			return resp, err
		}
		wanted, err := b.refusal(resp)
		// An answer to HEAD has no body, to say that its 400 is for an expired token.
		if req.Method == http.MethodHead && resp.StatusCode == http.StatusBadRequest {
			err = fmt.Errorf("%w: %w, which is how an expired session shows", backend.ErrDenied, err)
		}
		denied := errors.Is(err, backend.ErrDenied)
		switch {
		case sent < 3 && wanted != "" && wanted != region:
			b.region.Store(&wanted)
		case sent < 3 && denied && b.keys.renew(ctx, keys):
		case denied:
			return nil, fmt.Errorf("%w (%s)", err, keys.advice)
		default:
			return nil, err
		}
	}
}

// sign leaves the range out, since a caching proxy may widen or drop it.
func sign(r *http.Request, keys *keys, region string) {
	span := r.Header.Get("Range")
	r.Header.Del("Range")
	r.Header = signer.SignV4(*r, keys.AccessKeyID, keys.SecretAccessKey, keys.SessionToken, region).Header
	if span != "" {
		r.Header.Set("Range", span)
	}
}

// call is do for a request whose answer holds nothing.
func (b *bucket) call(ctx context.Context, req *request) error {
	resp, err := b.do(ctx, req) //nolint:bodyclose // Drain closes it
	if err == nil {
		httpx.Drain(resp)
	}
	return err
}

// refusal reads an error, and the bucket's region if the server gives it.
func (b *bucket) refusal(resp *http.Response) (region string, err error) {
	var body struct{ Code, Message, Region string }
	_ = xml.Unmarshal(httpx.Drain(resp), &body) // a proxy's error is not XML
	region = cmp.Or(resp.Header.Get("X-Amz-Bucket-Region"), body.Region)
	// It becomes part of a host name.
	if resp.StatusCode == http.StatusNotFound || strings.Trim(region, "abcdefghijklmnopqrstuvwxyz0123456789-") != "" {
		region = ""
	}
	err = httpx.Refusal(resp, body.Code, body.Message)
	switch body.Code {
	case "NoSuchBucket":
		err = fmt.Errorf("bucket %s does not exist: create it, or check AWS_ENDPOINT_URL", b.name)
	case "ExpiredToken", "InvalidToken", "TokenRefreshRequired":
		if !errors.Is(err, backend.ErrDenied) {
			err = fmt.Errorf("%w: %w", backend.ErrDenied, err)
		}
	case "RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted", "ConditionalRequestConflict":
		err = backend.Temporary(err)
	}
	return region, err
}

type object struct {
	name string
	size int64
	age  time.Duration
}

// list returns the objects directly in dir whose names start with prefix.
func (b *bucket) list(ctx context.Context, dir, prefix string) ([]object, error) {
	objects, _, err := b.listAll(ctx, dir, prefix)
	return objects, err
}

// listAll is list, with the names of the directories in dir too.
func (b *bucket) listAll(ctx context.Context, dir, prefix string) (objects []object, dirs []string, err error) {
	req := newRequest(http.MethodGet, "")
	req.query = url.Values{"list-type": {"2"}, "prefix": {dir + prefix}, "delimiter": {"/"}}
	for range maxListPages {
		resp, err := b.do(ctx, req) //nolint:bodyclose // Decode closes it
		if err != nil {
			return nil, nil, err
		}
		var page struct {
			XMLName               xml.Name `xml:"ListBucketResult"`
			IsTruncated           bool
			NextContinuationToken string
			CommonPrefixes        []struct{ Prefix string }
			Contents              []struct {
				Key          string
				Size         int64
				LastModified time.Time
			}
		}
		if err := httpx.Decode(resp, xml.Unmarshal, &page); err != nil {
			return nil, nil, err
		}
		for _, entry := range page.Contents {
			name, ok := strings.CutPrefix(entry.Key, dir)
			if !ok {
				return nil, nil, backend.Temporary(fmt.Errorf("the listing of %s holds %q", dir, entry.Key))
			}
			if name != "" && !strings.Contains(name, "/") {
				objects = append(objects, object{name, entry.Size, max(0, httpx.Now(resp).Sub(entry.LastModified))})
			}
		}
		for _, entry := range page.CommonPrefixes {
			dirs = append(dirs, path.Base(entry.Prefix))
		}
		if !page.IsTruncated {
			return objects, dirs, nil
		}
		req.query.Set("continuation-token", page.NextContinuationToken)
	}
	return nil, nil, fmt.Errorf("the listing of %s does not end", dir)
}
