package s3store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"
	"gopkg.in/ini.v1"

	"github.com/sbxkit/sbxkit/internal/base/textfile"
	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const (
	// metadataTimeout is what it costs to learn that this is not an EC2 machine.
	metadataTimeout = 2 * time.Second
	renewalMargin   = time.Minute
)

// keys are credentials, which may be empty.
type keys struct {
	credentials.Value
	advice string // for when they are refused
}

// keyring follows the standard AWS chain. Unlike minio-go's own, it honours
// AWS_EC2_METADATA_DISABLED, and says why a source failed.
type keyring struct {
	client *httpx.Client

	mu      sync.Mutex
	current *keys
	renewAt time.Time // zero: never
}

func (k *keyring) get(ctx context.Context) (*keys, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.current != nil && (k.renewAt.IsZero() || time.Now().Before(k.renewAt)) {
		return k.current, nil
	}
	if err := k.load(ctx); err != nil && (k.current == nil || time.Now().After(k.current.Expiration)) {
		return nil, err
	}
	return k.current, nil
}

// renew reports whether there are other credentials than the refused ones.
func (k *keyring) renew(ctx context.Context, refused *keys) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.current == refused && k.load(ctx) != nil {
		return false
	}
	return k.current.Value != refused.Value
}

func (k *keyring) load(ctx context.Context) error {
	found, err := k.find(ctx)
	if err != nil {
		return err
	}
	k.current, k.renewAt = found, time.Time{}
	if left := time.Until(found.Expiration); !found.Expiration.IsZero() {
		k.renewAt = time.Now().Add(max(left/2, left-renewalMargin))
	}
	return nil
}

func (k *keyring) find(ctx context.Context) (*keys, error) {
	cc := &credentials.CredContext{Context: ctx, Client: &http.Client{Transport: k.client}}
	if value, _ := new(credentials.EnvAWS).RetrieveWithCredContext(cc); value.AccessKeyID != "" {
		if value.SecretAccessKey == "" {
			return nil, fmt.Errorf("%w: AWS_ACCESS_KEY_ID is set, and AWS_SECRET_ACCESS_KEY is not", backend.ErrDenied)
		}
		return &keys{value, "the credentials came from AWS_ACCESS_KEY_ID"}, nil
	}
	advice := "no AWS credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
	switch value, err := new(credentials.FileAWSCredentials).RetrieveWithCredContext(cc); {
	case value.AccessKeyID != "":
		return &keys{value, "the credentials came from AWS profile " + profileName()}, nil
	case err != nil && os.Getenv("AWS_PROFILE") != "":
		return nil, fmt.Errorf("%w: reading AWS profile %s: %w", backend.ErrDenied, profileName(), err)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		advice += "; the default profile gave: " + err.Error()
	}
	// A role's endpoints are on this machine or its link, and never behind a proxy.
	direct := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: metadataTimeout}
	role := &credentials.IAM{Client: direct, Endpoint: os.Getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT")}
	promised := true
	switch {
	case os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE") != "":
		role.Client, role.Endpoint = cc.Client, os.Getenv("AWS_ENDPOINT_URL_STS")
	case os.Getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") != "" || os.Getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI") != "":
		role.Endpoint = ""
	case strings.EqualFold(os.Getenv("AWS_EC2_METADATA_DISABLED"), "true"):
		return &keys{advice: advice}, nil
	default:
		promised = k.current != nil && k.current.AccessKeyID != ""
	}
	switch value, err := role.RetrieveWithCredContext(cc); {
	case err == nil:
		return &keys{value, "the credentials came from this machine's IAM role"}, nil
	case promised || ctx.Err() != nil:
		return nil, backend.Temporary(fmt.Errorf("getting the IAM role's credentials: %w", err))
	}
	return &keys{advice: advice}, nil // a public bucket needs none
}

func profileName() string { return cmp.Or(os.Getenv("AWS_PROFILE"), "default") }

// profileSettings returns what the AWS configuration file says, if anything.
func profileSettings() (region, endpoint string) {
	data, err := textfile.Read(cmp.Or(os.Getenv("AWS_CONFIG_FILE"), filepath.Join(os.Getenv("HOME"), ".aws", "config")))
	if err != nil {
		return "", ""
	}
	file, err := ini.LoadSources(ini.LoadOptions{AllowNestedValues: true}, data)
	if err != nil {
		return "", ""
	}
	section, err := file.GetSection("profile " + profileName())
	if err != nil {
		section = file.Section(profileName())
	}
	return section.Key("region").String(), section.Key("endpoint_url").String()
}
