package s3store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/credentials/endpointcreds"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	"github.com/aws/smithy-go/logging"

	"github.com/sbxkit/sbxkit/registry/internal/backend"
	"github.com/sbxkit/sbxkit/registry/internal/httpx"
)

const (
	// metadataTimeout, twice over, is what it costs to learn that this is not an EC2 machine.
	metadataTimeout = time.Second
	renewalMargin   = time.Minute

	fromVariables = "AWS_ACCESS_KEY_ID"
	fromMachine   = "this machine's IAM role"
)

// keys are credentials, which may be empty.
type keys struct {
	aws.Credentials
	origin string
}

// advice is for when the keys are refused.
func (k *keys) advice() string {
	if !k.HasKeys() {
		return "no AWS credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
	}
	return "the credentials came from " + k.origin
}

// keyring holds the credentials of one identity. If their source fails, so does
// the request: it never goes on to the next source.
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
	if err := k.load(ctx); err != nil && (k.current == nil || k.current.Expired()) {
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
	now := k.current
	return now.AccessKeyID != refused.AccessKeyID || now.SecretAccessKey != refused.SecretAccessKey || now.SessionToken != refused.SessionToken
}

func (k *keyring) load(ctx context.Context) error {
	provider, origin, err := k.find(ctx)
	if err != nil {
		return fmt.Errorf("%w: reading AWS profile %s: %w", backend.ErrDenied, profileName(), err)
	}
	known := k.current != nil && k.current.HasKeys()
	if known && origin != k.current.origin {
		return fmt.Errorf("%w: the credentials from %s are gone", backend.ErrDenied, k.current.origin)
	}
	found, err := provider.Retrieve(ctx)
	// With no source at all, the bucket may be public.
	if err != nil && (origin != fromMachine || known || ctx.Err() != nil) {
		return explain(origin, err)
	}
	k.current, k.renewAt = &keys{found, origin}, time.Time{}
	if left := time.Until(found.Expires); found.CanExpire {
		k.renewAt = time.Now().Add(max(left/2, left-renewalMargin))
	}
	return nil
}

// find picks the source: the variables, the profile, or else a role of the machine's.
func (k *keyring) find(ctx context.Context) (_ aws.CredentialsProvider, origin string, err error) {
	inVariables := cmp.Or(os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_ACCESS_KEY")) != ""
	if inVariables && chosenProfile() == "" {
		return variables{}, fromVariables, nil
	}
	files, err := openProfileFiles()
	if err != nil && inVariables {
		return variables{}, fromVariables, nil
	} else if err != nil {
		return nil, "", err
	}
	defer files.close()
	profile, err := files.profile(ctx)
	switch {
	case inVariables && (err != nil || !startsFromVariables(&profile)):
		return variables{}, fromVariables, nil
	case err != nil:
		return nil, "", err
	}
	options := append(k.sdkOptions(profile), files.options()...)
	if namesIdentity(profile) { // else the SDK would prefer a web identity
		options = append(options, config.WithSharedConfigProfile(profileName()))
	}
	cfg, err := config.LoadDefaultConfig(ctx, options...)
	if _, ok := errors.AsType[config.AssumeRoleTokenProviderNotSetError](err); ok {
		err = errors.New("its role needs an MFA code, and sbxkit asks for none: export the keys from aws configure export-credentials")
	}
	switch {
	case err != nil:
		return nil, "", err
	case namesIdentity(profile):
		origin = strings.TrimSuffix("AWS profile "+profileName()+", as "+profile.RoleARN, ", as ")
	case aws.IsCredentialsProvider(cfg.Credentials, (*ec2rolecreds.Provider)(nil)):
		origin = fromMachine
	case os.Getenv("AWS_WEB_IDENTITY_TOKEN_FILE") != "":
		origin = "AWS_WEB_IDENTITY_TOKEN_FILE, as " + os.Getenv("AWS_ROLE_ARN")
	default:
		origin = "this container's IAM role"
	}
	return cfg.Credentials, origin, nil
}

func (k *keyring) sdkOptions(profile config.SharedConfig) []func(*config.LoadOptions) error {
	// A role's endpoints are on this machine or its link, and never behind a proxy.
	direct := func(timeout time.Duration) *http.Client {
		return &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: timeout}
	}
	proxied := awshttp.NewBuildableClient().WithTimeout(k.client.StallTimeout()).WithTransportOptions(func(t *http.Transport) {
		t.Proxy, t.DisableKeepAlives = k.client.Proxy(), true
	})
	return []func(*config.LoadOptions) error{
		config.WithHTTPClient(proxied),
		config.WithDefaultRegion("us-east-1"),
		config.WithDefaultsMode(aws.DefaultsModeLegacy), // "auto" would ask the metadata service
		config.WithLogger(logging.Nop{}),
		config.WithRetryer(func() aws.Retryer { return aws.NopRetryer{} }), // our callers retry
		config.WithEndpointCredentialOptions(func(o *endpointcreds.Options) { o.HTTPClient = direct(k.client.StallTimeout()) }),
		config.WithEC2RoleCredentialOptions(func(o *ec2rolecreds.Options) {
			env, _ := config.NewEnvConfig() // LoadDefaultConfig has passed it
			o.Client = imds.NewFromConfig(aws.Config{ConfigSources: []any{env, profile}}, func(o *imds.Options) {
				o.HTTPClient, o.Retryer, o.Logger = direct(metadataTimeout), aws.NopRetryer{}, logging.Nop{}
			})
		}),
	}
}

func namesIdentity(p config.SharedConfig) bool {
	return cmp.Or(p.Credentials.AccessKeyID, p.RoleARN, p.CredentialProcess, p.LoginSession,
		p.SSOSessionName, p.SSOStartURL, p.SSOAccountID, p.SSORoleName) != ""
}

// startsFromVariables reports whether the keys in the environment are there only to assume p's role.
func startsFromVariables(p *config.SharedConfig) bool {
	return p != nil && (p.CredentialSource == "Environment" || startsFromVariables(p.Source))
}

// variables gives the keys in the environment, whatever else is wrong with the AWS settings.
type variables struct{}

func (variables) Retrieve(context.Context) (aws.Credentials, error) {
	c := aws.Credentials{
		AccessKeyID:     cmp.Or(os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_ACCESS_KEY")),
		SecretAccessKey: cmp.Or(os.Getenv("AWS_SECRET_ACCESS_KEY"), os.Getenv("AWS_SECRET_KEY")),
		SessionToken:    os.Getenv("AWS_SESSION_TOKEN"),
	}
	if !c.HasKeys() {
		return aws.Credentials{}, errors.New("it is set, and AWS_SECRET_ACCESS_KEY is not")
	}
	return c, nil
}

// explain sorts the failure of a source into temporary and lasting.
func explain(origin string, err error) error {
	text := strings.TrimPrefix(err.Error(), "failed to refresh cached credentials, ")
	switch {
	case strings.Contains(text, "parse failed of process output"): // which it quotes, secrets and all
		text = "its credential_process did not print the JSON that AWS specifies"
	case origin == fromMachine || retry.NewStandard().IsErrorRetryable(err):
		return backend.Temporary(fmt.Errorf("getting credentials from %s: %s", origin, text))
	case strings.Contains(text, "SSO"):
		text += "; run aws sso login --profile " + profileName()
	}
	return fmt.Errorf("%w: getting credentials from %s: %s", backend.ErrDenied, origin, text)
}

// profileFiles are the two files that hold profiles, for the SDK to read.
type profileFiles struct{ config, credentials *os.File }

func openProfileFiles() (f profileFiles, err error) {
	if f.config, err = copyForSDK(configPath()); err != nil {
		return f, err
	}
	if f.credentials, err = copyForSDK(credentialsPath()); err != nil {
		f.config.Close()
	}
	return f, err
}

func (f profileFiles) close() {
	f.config.Close()
	f.credentials.Close()
}

func (f profileFiles) options() []func(*config.LoadOptions) error {
	return []func(*config.LoadOptions) error{
		config.WithSharedConfigFiles([]string{f.config.Name()}), config.WithSharedCredentialsFiles([]string{f.credentials.Name()}),
	}
}

// profile returns the one in use. Only the default one may be missing.
func (f profileFiles) profile(ctx context.Context) (config.SharedConfig, error) {
	p, err := config.LoadSharedConfigProfile(ctx, profileName(), func(o *config.LoadSharedConfigOptions) {
		o.ConfigFiles, o.CredentialsFiles = []string{f.config.Name()}, []string{f.credentials.Name()}
	})
	_, badSource := errors.AsType[config.SharedConfigAssumeRoleError](err)
	switch _, missing := errors.AsType[config.SharedConfigProfileNotExistError](err); {
	case err == nil:
		return p, nil
	case !missing || badSource:
		return p, errors.New(strings.NewReplacer(f.config.Name(), configPath(), f.credentials.Name(), credentialsPath()).Replace(err.Error()))
	case chosenProfile() != "":
		return p, fmt.Errorf("it is in neither %s nor %s", configPath(), credentialsPath())
	}
	return p, nil
}
