package dockerfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/files"
	"github.com/sbxkit/sbxkit/builder/internal/dockerfile/stepcache"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
	"github.com/sbxkit/sbxkit/registry"
)

const maxDownload = 64 << 30

// downloaded is what a URL gave.
type downloaded struct {
	Digest       digest.Digest `json:"digest"`
	Size         int64         `json:"size"`
	ETag         string        `json:"etag,omitempty"`
	LastModified string        `json:"lastModified,omitempty"`

	path string
}

// download gets the file of an ADD. Its content is the step's input, so the
// server is asked on every build, unless --checksum pins a file that we have.
func (b *Build) download(ctx context.Context, o *origin) error {
	address, err := url.Parse(o.selector.Pattern)
	if err != nil {
		return invalid(err)
	}
	var file downloaded
	note := "download " + address.String()
	if !b.opts.NoCache && b.cache.ReadNote(note, &file) {
		file.path, _ = b.cache.Find(stepcache.Downloads, file.Digest.String())
	}
	if file.path == "" || file.Digest.String() != o.checksum {
		if file, err = b.fetch(ctx, address, file); err != nil {
			return fmt.Errorf("fetching %s: %w", address.Redacted(), err)
		}
		if err := b.cache.WriteNote(note, file); err != nil {
			return err
		}
	}
	if o.checksum != "" && file.Digest.String() != o.checksum {
		return invalidf("%s has the digest %s, not the one that --checksum gives", address.Redacted(), file.Digest)
	}
	name := path.Base(path.Join("/", address.Path))
	if name == "/" {
		name = "__unnamed__" // as Docker calls it
	}
	modified, _ := http.ParseTime(file.LastModified) // the zero time gets a default
	o.sources = []files.Source{files.Download(name, file.path, file.Size, file.Digest, modified)}
	return nil
}

// fetch returns cached if the server says that it still holds.
func (b *Build) fetch(ctx context.Context, address *url.URL, cached downloaded) (downloaded, error) {
	ctx, cancel := context.WithTimeout(ctx, b.opts.StepTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address.String(), nil)
	if err != nil {
		return downloaded{}, invalid(err)
	}
	if header, ok := b.opts.Secrets["HTTP_AUTH_HEADER_"+address.Hostname()]; ok {
		request.Header.Set("Authorization", strings.TrimSpace(string(header)))
	}
	if token, ok := b.opts.Secrets["HTTP_AUTH_TOKEN_"+address.Hostname()]; ok {
		request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(string(token)))
	}
	// If-Modified-Since is not sent: it misses a file that was put back to an older one.
	if cached.path != "" && cached.ETag != "" {
		request.Header.Set("If-None-Match", cached.ETag)
	}
	response, err := b.httpClient().Do(request)
	if err != nil {
		if errors.Is(err, egress.ErrDenied) {
			return downloaded{}, invalid(errors.Unwrap(err))
		}
		return downloaded{}, errkind.Mark(errors.Unwrap(err), registry.ErrTemporary)
	}
	defer response.Body.Close()
	switch status := response.StatusCode; {
	case status == http.StatusNotModified && cached.path != "":
		return cached, nil
	case status == http.StatusTooManyRequests || status >= http.StatusInternalServerError:
		return downloaded{}, errkind.Mark(fmt.Errorf("the server answered %d %s", status, http.StatusText(status)), registry.ErrTemporary)
	case status == http.StatusUnauthorized:
		return downloaded{}, invalidf("the server answered 401 Unauthorized: pass --secret id=HTTP_AUTH_TOKEN_%s,env=NAME", address.Hostname())
	case status != http.StatusOK:
		return downloaded{}, invalidf("the server answered %d %s", status, http.StatusText(status))
	}
	return b.save(response)
}

// httpClient reaches what a RUN step could, after redirects too.
func (b *Build) httpClient() *http.Client {
	return &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return egress.Dial(ctx, b.opts.Network, address)
		},
		DisableCompression:    true, // a .tar.gz must arrive as it is
		DisableKeepAlives:     true,
		TLSHandshakeTimeout:   time.Minute,
		ResponseHeaderTimeout: 5 * time.Minute,
	}}
}

func (b *Build) save(response *http.Response) (downloaded, error) {
	file := downloaded{ETag: response.Header.Get("ETag"), LastModified: response.Header.Get("Last-Modified")}
	temp, digester := b.cache.TempPath(), digest.SHA256.Digester()
	defer os.Remove(temp)
	err := writeFile(temp, func(w io.Writer) (err error) {
		file.Size, err = io.Copy(io.MultiWriter(w, digester.Hash()), io.LimitReader(response.Body, maxDownload+1))
		if _, fromDisk := errors.AsType[*os.PathError](err); err != nil && !fromDisk {
			return errkind.Mark(err, registry.ErrTemporary)
		}
		return err
	})
	if err != nil {
		return file, err
	}
	if file.Size > maxDownload {
		return file, invalidf("it is larger than %d GiB", maxDownload>>30)
	}
	file.Digest = digester.Digest()
	file.path, err = b.cache.File(stepcache.Downloads, file.Digest.String(), func(path string) error { return os.Rename(temp, path) })
	return file, err
}
