package registry_test

import (
	"cmp"
	"crypto/sha1"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/sbxkit/sbxkit/internal/test/storetest"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
	"github.com/sbxkit/sbxkit/registry"
)

func signerOf(r *http.Request) string {
	_, rest, _ := strings.Cut(r.Header.Get("Authorization"), "Credential=")
	key, _, _ := strings.Cut(rest, "/")
	return cmp.Or(key, "nobody")
}

// serveAWS is STS, SSO and the metadata service, and an S3 whose every object holds the key that asked for it.
func serveAWS(w http.ResponseWriter, r *http.Request) {
	expiry := time.Now().Add(time.Hour).UTC()
	switch action := r.FormValue("Action"); {
	case strings.HasSuffix(r.FormValue("RoleArn"), "/forbidden"):
		http.Error(w, "<ErrorResponse><Error><Code>AccessDenied</Code><Message>not in the trust policy</Message></Error></ErrorResponse>", http.StatusForbidden)
	case strings.HasSuffix(r.FormValue("RoleArn"), "/down"):
		w.WriteHeader(http.StatusServiceUnavailable)
	case action != "":
		fmt.Fprintf(w, "<%[1]sResponse><%[1]sResult><Credentials><AccessKeyId>%s-by-%s</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"+
			"<SessionToken>t</SessionToken><Expiration>%s</Expiration></Credentials></%[1]sResult></%[1]sResponse>",
			action, filepath.Base(r.FormValue("RoleArn")), signerOf(r), expiry.Format(time.RFC3339))
	case r.URL.Path == "/token":
		fmt.Fprint(w, `{"accessToken":"renewed","expiresIn":3600}`)
	case r.URL.Path == "/federation/credentials":
		fmt.Fprintf(w, `{"roleCredentials":{"accessKeyId":"sso-%s","secretAccessKey":"s","expiration":%d}}`, r.Header.Get("X-Amz-Sso_bearer_token"), expiry.UnixMilli())
	case strings.HasSuffix(r.URL.Path, "/security-credentials/machine"):
		fmt.Fprintf(w, `{"Code":"Success","AccessKeyId":"machine","SecretAccessKey":"s","Expiration":%q}`, expiry.Format(time.RFC3339))
	case strings.HasPrefix(r.URL.Path, "/latest/"):
		w.Header().Set("X-Aws-Ec2-Metadata-Token-Ttl-Seconds", "60")
		fmt.Fprint(w, "machine")
	default:
		fmt.Fprint(w, signerOf(r))
	}
}

// useAWS points every AWS service at url, with no keys and the profiles in config.
func useAWS(t *testing.T, url, config string, settings ...string) (home string) {
	home = t.TempDir()
	for _, setting := range slices.Concat(testserver.S3Env(url), []string{
		"HOME=" + home, "AWS_CONFIG_FILE=", "AWS_SHARED_CREDENTIALS_FILE=", "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=",
		"AWS_ENDPOINT_URL_STS=" + url, "AWS_ENDPOINT_URL_SSO=" + url, "AWS_ENDPOINT_URL_SSO_OIDC=" + url,
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=" + url,
	}, settings) {
		name, value, _ := strings.Cut(strings.ReplaceAll(setting, "~", home), "=")
		t.Setenv(name, value)
	}
	writeFile(t, home+"/.aws/config", strings.ReplaceAll(config, "~", home))
	return home
}

func writeFile(t *testing.T, path, text string) {
	fatal.If(t, os.MkdirAll(filepath.Dir(path), 0o700))
	fatal.If(t, os.WriteFile(path, []byte(text), 0o700))
}

func whoReads(t *testing.T, store registry.Store) (string, error) {
	who, err := readBlob(t, store, someDigest, 0, -1)
	return string(who), err
}

func TestWhoSignsS3Requests(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(serveAWS))
	defer server.Close()
	const (
		source = "[profile source]\naws_access_key_id = source\naws_secret_access_key = s\n"
		arn    = "role_arn = arn:aws:iam::123456789012:role/"
		role   = arn + "pusher\nsource_profile = source\n" + source
		sso    = "sso_account_id = 1\nsso_role_name = r\n[sso-session s]\nsso_region = us-east-1\nsso_start_url = u\n"
	)
	ci, keys := []string{"AWS_PROFILE=ci"}, []string{"AWS_ACCESS_KEY_ID=variables", "AWS_SECRET_ACCESS_KEY=s"}
	webIdentity := []string{"AWS_WEB_IDENTITY_TOKEN_FILE=~/token", "AWS_ROLE_ARN=arn:aws:iam::123456789012:role/pod"}
	for name, c := range map[string]struct {
		config       string
		settings     []string
		who, refusal string
	}{
		"the machine":                   {who: "machine"},
		"nobody":                        {settings: []string{"AWS_EC2_METADATA_DISABLED=true"}, who: "nobody"},
		"a profile with just a region":  {config: "[profile ci]\nregion = eu-west-1\n", settings: ci, who: "machine"},
		"a role":                        {config: "[profile ci]\n" + role, settings: ci, who: "pusher-by-source"},
		"a role after a BOM, with CRLF": {config: "\ufeff" + strings.ReplaceAll("[default]\n"+role, "\n", "\r\n"), who: "pusher-by-source"},
		"a chain of roles":              {config: "[default]\n" + arn + "last\nsource_profile = ci\n[profile ci]\n" + role, who: "last-by-pusher-by-source"},
		"a role beside its own keys":    {config: source + arn + "own\nsource_profile = source\n", settings: []string{"AWS_PROFILE=source"}, who: "own-by-source"},
		"a role from the machine's":     {config: "[default]\n" + arn + "r\ncredential_source = Ec2InstanceMetadata\n", who: "r-by-machine"},
		"a role from the variables":     {config: "[profile ci]\n" + arn + "r\ncredential_source = Environment\n", settings: append(keys, ci...), who: "r-by-variables"},
		"a web identity":                {settings: webIdentity, who: "pod-by-nobody"},
		"a profile before that":         {config: "[default]\n" + role, settings: webIdentity, who: "pusher-by-source"},
		"the variables before all":      {settings: append(keys, ci...), who: "variables"},
		"a renewed SSO token":           {config: "[default]\nsso_session = s\n" + sso, who: "sso-renewed"},
		"a bare process":                {config: "[default]\ncredential_process = ~/keys\n", who: "process"},
		"a process in quotes":           {config: "[default]\ncredential_process = \"~/my tools/keys\" \"a #b\" $HOME \"it's\"\n", who: "process[a #b][$HOME][it's]"},

		"a forbidden role":       {config: "[default]\n" + arn + "forbidden\nsource_profile = source\n" + source, refusal: "not in the trust policy"},
		"STS down":               {config: "[default]\n" + arn + "down\nsource_profile = source\n" + source, refusal: "attempts: 2"},
		"a missing source":       {config: "[default]\n" + arn + "r\nsource_profile = absent\n", refusal: "absent"},
		"MFA":                    {config: "[default]\nmfa_serial = 1\n" + role, refusal: "MFA code"},
		"half a key":             {config: "[default]\naws_access_key_id = half\n", refusal: "profile default"},
		"a failing process":      {config: "[default]\ncredential_process = false\n", refusal: "credential_process"},
		"a garbled process":      {config: "[default]\ncredential_process = echo hunter2\n", refusal: "did not print the JSON"},
		"no SSO login":           {config: "[default]\nsso_session = other\n" + strings.Replace(sso, "session s", "session other", 1), refusal: "aws sso login"},
		"a file that is no file": {settings: []string{"AWS_SHARED_CREDENTIALS_FILE=~"}, refusal: "is a directory"},
	} {
		t.Run(name, func(t *testing.T) {
			home := useAWS(t, server.URL, c.config, append([]string{"AWS_EC2_METADATA_DISABLED=false"}, c.settings...)...)
			writeFile(t, home+"/token", "jwt")
			writeFile(t, fmt.Sprintf("%s/.aws/sso/cache/%x.json", home, sha1.Sum([]byte("s"))),
				`{"accessToken":"old","expiresAt":"2020-01-01T00:00:00Z","refreshToken":"r","clientId":"i","clientSecret":"s"}`)
			for _, path := range []string{"/keys", "/my tools/keys"} {
				writeFile(t, home+path, "#!/bin/sh\nfor a; do id=\"$id[$a]\"; done\n"+`printf '{"Version":1,"AccessKeyId":"process%s","SecretAccessKey":"s"}' "$id"`)
			}
			who, err := whoReads(t, storetest.Open(t, "s3://bucket/test", registry.Options{Attempts: 2, RetryDelay: time.Millisecond}))
			if c.refusal == "" {
				wantEqual(t, "signer", must(who, err)(t), c.who)
			} else if wantError(t, err, nil, c.refusal); strings.Contains(err.Error(), "hunter2") {
				t.Errorf("%q gives a secret away", err)
			}
		})
	}
}

func TestAProfileThatVanishesIsNotReplacedByTheMachine(t *testing.T) {
	var revoked atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if revoked.Load() && signerOf(r) == "mine" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		serveAWS(w, r)
	}))
	defer server.Close()
	home := useAWS(t, server.URL, "[default]\naws_access_key_id = mine\naws_secret_access_key = s\n", "AWS_EC2_METADATA_DISABLED=false")
	store := storetest.Open(t, "s3://bucket/test", registry.Options{})
	wantEqual(t, "signer", must(whoReads(t, store))(t), "mine")
	revoked.Store(true)
	writeFile(t, home+"/.aws/config", "")
	_, err := whoReads(t, store)
	wantError(t, err, registry.ErrDenied, "profile default")
}

func TestAWSCABundle(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(serveAWS))
	defer server.Close()
	const role = "[default]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = default\naws_access_key_id = k\naws_secret_access_key = s\n"
	for config, setting := range map[string]string{role: "AWS_CA_BUNDLE=~/ca.pem", role + "ca_bundle = ~/ca.pem\n": "AWS_CA_BUNDLE="} {
		home := useAWS(t, server.URL, config, setting)
		writeFile(t, home+"/ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
		wantEqual(t, "signer", must(whoReads(t, storetest.Open(t, "s3://bucket/test", registry.Options{})))(t), "r-by-k")
		writeFile(t, home+"/ca.pem", "no certificate")
		_, err := registry.Open(t.Context(), must(registry.ParseRef("s3://bucket/test"))(t), registry.Options{})
		wantError(t, err, nil, "AWS_CA_BUNDLE", "ca.pem")
	}
}
