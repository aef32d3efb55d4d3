package s3store

import (
	"cmp"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync/atomic"
	"time"

	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/smithy-go/encoding/httpbinding"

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
	// inHost says that the bucket's name goes in the host's, not in the path.
	inHost bool
	keys   *keyring

	// region is a guess until the server corrects it, which saves asking first.
	region   atomic.Pointer[string]
	checksum atomic.Int32
	// leftMarker says that a deletion has only hidden its object.
	leftMarker atomic.Bool
}

func newBucket(client *httpx.Client, endpoint, name string) (*bucket, error) {
	settings := readSettings()
	client, err := client.Trusting(settings.caBundle)
	if err != nil {
		return nil, fmt.Errorf("AWS_CA_BUNDLE, or the profile's ca_bundle: %w", err)
	}
	b := &bucket{client: client, name: name, keys: &keyring{client: client}}
	b.region.Store(&settings.region)
	if endpoint = cmp.Or(endpoint, settings.endpoint); endpoint != "" {
		u, err := url.Parse(strings.TrimRight(strings.TrimSpace(endpoint), "/"))
		if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return nil, fmt.Errorf("the S3 endpoint %q (AWS_ENDPOINT_URL) must be a URL such as https://HOST:PORT", endpoint)
		}
		b.endpoint = url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}
	}
	switch settings.addressingStyle {
	case "auto": // AWS's certificate covers one label
		b.inHost = b.isAWS() && !strings.ContainsAny(name, "._")
	case "virtual":
		b.inHost = net.ParseIP(b.endpoint.Hostname()) == nil
	case "path":
	default:
		return nil, fmt.Errorf("addressing_style in AWS profile %s is %q: write virtual, path or auto", profileName(), settings.addressingStyle)
	}
	return b, nil
}

func (b *bucket) isAWS() bool { return b.endpoint.Host == "" }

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
	u := b.endpoint
	if b.isAWS() {
		u = url.URL{Scheme: "https", Host: "s3." + region + ".amazonaws.com"}
		if strings.HasPrefix(region, "cn-") {
			u.Host += ".cn"
		}
	}
	if b.inHost {
		u.Host = b.name + "." + u.Host
	} else {
		u.Path += "/" + b.name
	}
	u.Path += "/" + req.key
	u.RawPath, u.RawQuery = httpbinding.EscapePath(u.Path, false), strings.ReplaceAll(req.query.Encode(), "+", "%20")
	return &u
}

// do returns a response that succeeded. It sends the request again at once when
// the answer is to use another region or checksum, or there are newer credentials.
func (b *bucket) do(ctx context.Context, req *request) (*http.Response, error) {
	for corrections := 0; ; {
		keys, err := b.keys.get(ctx)
		if err != nil {
			return nil, err
		}
		region, checksum := *b.region.Load(), b.checksum.Load()
		if err := addChecksum(req, checksum); err != nil {
			return nil, err
		}
		req.URL = b.url(req, region)
		resp, err := b.client.Do(ctx, req.Request, func(r *http.Request) { b.sign(r, keys, region) })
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
		case req.Body != nil && checksum < checksumMD5 && wantsOtherChecksum(err):
			b.checksum.CompareAndSwap(checksum, checksum+1)
			continue
		case corrections < 2 && wanted != "" && wanted != region:
			b.region.Store(&wanted)
		case corrections < 2 && denied && b.keys.renew(ctx, keys):
		case denied:
			return nil, fmt.Errorf("%w (%s)", err, keys.advice())
		default:
			return nil, err
		}
		corrections++
	}
}

// sign covers the configured headers that are S3's own, as it demands. It leaves
// the range out, since a caching proxy may widen or drop it.
func (b *bucket) sign(r *http.Request, keys *keys, region string) {
	for name, values := range b.client.Headers() {
		// S3 refuses any other request that says how to encrypt, unless the key is the customer's.
		onlyForPut := strings.HasPrefix(name, "X-Amz-Server-Side-Encryption") && !strings.Contains(name, "-Customer-")
		switch {
		case onlyForPut && r.Method != http.MethodPut:
			r.Header[name] = nil
		case strings.HasPrefix(name, "X-Amz-") && r.Header.Get(name) == "":
			r.Header[name] = values
		}
	}
	if !keys.HasKeys() {
		return
	}
	signed := r.Clone(r.Context())
	maps.DeleteFunc(signed.Header, func(name string, values []string) bool { return name == "Range" || len(values) == 0 })
	// A signer that is kept would go on with an old secret, if its key has the same id.
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	_ = signer.SignHTTP(r.Context(), keys.Credentials, signed, r.Header.Get(headerPayloadHash), "s3", region, time.Now()) // it only hashes
	r.Host = signed.Host                                                                                                  // without a default port
	maps.Copy(r.Header, signed.Header)
}

// call is do for a request whose answer holds nothing.
func (b *bucket) call(ctx context.Context, req *request) error {
	resp, err := b.do(ctx, req) //nolint:bodyclose // Drain closes it
	if err == nil {
		httpx.Drain(resp)
		if req.Method == http.MethodDelete && resp.Header.Get("X-Amz-Delete-Marker") == "true" {
			b.leftMarker.Store(true)
		}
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
	case "SecondLevelDomainForbidden", "PathStyleDomainForbidden", "VirtualHostDomainRequired":
		err = fmt.Errorf("%w; to put the bucket in the host's name, run aws configure set s3.addressing_style virtual", err)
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
