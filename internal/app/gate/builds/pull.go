package builds

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"runtime"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/vm/egress"
)

const (
	maxImageConfig = 8 * units.MiB
	maxLayers      = 256
)

// login is a caller's own credentials for a registry.
type login struct{ Type, Username, Password, ServiceAccountJSON string }

func (l *login) authenticator() (authn.Authenticator, error) {
	switch {
	case l == nil:
		return authn.Anonymous, nil
	case l.Type == "registry":
		return &authn.Basic{Username: l.Username, Password: l.Password}, nil
	case l.Type == "gcp":
		return &authn.Basic{Username: "_json_key", Password: l.ServiceAccountJSON}, nil
	}
	return nil, api.NotServed(fmt.Sprintf("a registry login of type %.20q (give a user name and a password)", l.Type))
}

// parseImage knows no name for a file. A registry on the host's loopback needs no TLS.
func parseImage(text string) (name.Reference, error) {
	var options []name.Option
	if strings.HasPrefix(text, egress.HostName+":") {
		options = append(options, name.Insecure)
	}
	ref, err := name.ParseReference(text, options...)
	if err != nil {
		return nil, badRequest("%.200q is not an image in a registry: write [HOST/]REPOSITORY[:TAG]", text)
	}
	return ref, nil
}

// pull keeps the image as a layout. Every connection, to a token server or after
// a redirect too, is one that the tenant's sandboxes could make.
func (j *job) pull(ctx context.Context) (dir string, _ error) {
	network := egress.Config{Policy: egress.Policy{Allow: j.Service.Allow()}}
	transport := &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			conn, err := egress.Dial(ctx, network, address)
			if errors.Is(err, egress.ErrDenied) {
				return nil, fmt.Errorf("%w (the gateway's --allow must list it)", err)
			} else if err != nil { // it may name the host's proxy or resolver
				j.Log.Warn("pulling "+j.image.String(), "error", err)
				return nil, fmt.Errorf("%s could not be reached", address)
			}
			return conn, nil
		},
		TLSHandshakeTimeout: 30 * time.Second, ResponseHeaderTimeout: time.Minute,
	}
	defer transport.CloseIdleConnections()
	image, err := remote.Image(j.image, remote.WithContext(ctx), remote.WithTransport(transport), remote.WithAuth(j.login),
		remote.WithPlatform(v1.Platform{OS: "linux", Architecture: runtime.GOARCH}))
	if err != nil {
		return "", err
	}
	digest, err := j.checkImage(image)
	if err != nil {
		return "", err
	}
	j.build.logf("from %s, which is %s", j.image, digest)
	return j.keepImage(digest.Hex, func(dir string) error {
		path, err := layout.Write(dir, empty.Index)
		if err != nil {
			return err
		}
		return path.AppendImage(image)
	})
}

// checkImage goes by the manifest, to whose sizes each download is held.
func (j *job) checkImage(image v1.Image) (v1.Hash, error) {
	manifest, err := image.Manifest()
	if err != nil {
		return v1.Hash{}, err
	}
	room := j.tenant.Limits.Stored
	for _, blob := range append([]v1.Descriptor{manifest.Config}, manifest.Layers...) {
		if blob.Size < 0 || blob.Size > room {
			return v1.Hash{}, fmt.Errorf("it is larger than the %s that this key may store", units.FormatSize(j.tenant.Limits.Stored))
		}
		room -= blob.Size
	}
	if manifest.Config.Size > maxImageConfig || len(manifest.Layers) > maxLayers {
		return v1.Hash{}, fmt.Errorf("it has more than %d layers, or a configuration of more than %s", maxLayers, units.FormatSize(maxImageConfig))
	}
	return image.Digest()
}
