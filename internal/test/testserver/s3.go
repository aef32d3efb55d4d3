package testserver

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
)

// What every S3Server has.
const (
	Bucket = "templates"
	// Garage takes only keys of this form.
	AccessKey = "GK000000000000000000000001"
	SecretKey = "5ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e70001"
)

// S3Server is an S3 server that has one empty bucket.
type S3Server struct {
	URL string
	// Fake is set where MinIO is not installed, and gofakes3 stands in. That
	// checks no credentials.
	Fake bool
	// Stop ends the server early.
	Stop func()
}

// S3 starts a server and points this process's AWS variables at it, so the test
// that calls it cannot be parallel. Its subtests can.
func S3(t testing.TB) *S3Server {
	t.Helper()
	binary, err := exec.LookPath("minio")
	if err != nil {
		fmt.Fprintln(os.Stderr, "notice: minio is not installed, so the S3 tests run against gofakes3")
		return FakeS3(t)
	}
	return startMinIO(t, binary).prepare(t)
}

// FakeS3 is S3 with gofakes3, which is cheap to start and to ask.
func FakeS3(t testing.TB) *S3Server {
	server := httptest.NewServer(gofakes3.New(s3mem.New()).Server())
	t.Cleanup(server.Close)
	return (&S3Server{URL: server.URL, Fake: true, Stop: server.Close}).prepare(t)
}

func (s *S3Server) prepare(t testing.TB) *S3Server {
	for _, setting := range S3Env(s.URL) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	s.MakeBucket(t, Bucket)
	return s
}

// S3Env is the environment that makes a process use the server at url, which
// may be a Proxy's, and keeps it from every other source of settings.
func S3Env(url string) []string {
	return []string{
		"AWS_ENDPOINT_URL=" + url, "AWS_ENDPOINT_URL_S3=", "AWS_REGION=us-east-1",
		"AWS_ACCESS_KEY_ID=" + AccessKey, "AWS_SECRET_ACCESS_KEY=" + SecretKey, "AWS_SESSION_TOKEN=",
		"AWS_EC2_METADATA_DISABLED=true", "AWS_PROFILE=", "AWS_WEB_IDENTITY_TOKEN_FILE=",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=", "AWS_CONTAINER_CREDENTIALS_FULL_URI=",
		"AWS_DEFAULT_PROFILE=", "AWS_CA_BUNDLE=", "AWS_ENDPOINT_URL_STS=", "AWS_ENDPOINT_URL_SSO=", "AWS_ENDPOINT_URL_SSO_OIDC=",
		"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS=", "AWS_ACCESS_KEY=", "AWS_SECRET_KEY=",
		"AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
	}
}

// Ref returns the reference to rest, such as "name:tag", in the bucket.
func (s *S3Server) Ref(rest string) string { return "s3://" + Bucket + "/" + rest }

func startMinIO(t testing.TB, binary string) *S3Server {
	data, home := t.TempDir(), t.TempDir()
	stop, addr := serve(t, "/minio/health/cluster", func(addr string) *exec.Cmd {
		cmd := exec.Command(binary, "server", "--quiet", "--address", addr, data)
		cmd.Env = []string{
			"HOME=" + home, "MINIO_ROOT_USER=" + AccessKey, "MINIO_ROOT_PASSWORD=" + SecretKey,
			"MINIO_BROWSER=off", "MINIO_UPDATE=off", "MINIO_CI_CD=1", "MINIO_SCANNER_SPEED=slowest", "MINIO_API_ODIRECT=off",
		}
		return cmd
	})
	return &S3Server{URL: "http://" + addr, Stop: stop}
}

// MakeBucket adds a bucket.
func (s *S3Server) MakeBucket(t testing.TB, name string) {
	t.Helper()
	status := http.StatusServiceUnavailable // until MinIO has loaded its users
	for deadline := time.Now().Add(time.Minute); status == http.StatusServiceUnavailable && time.Now().Before(deadline); {
		status = S3Request(t, http.MethodPut, s.URL+"/"+name, "")
		time.Sleep(10 * time.Millisecond)
	}
	if status != http.StatusOK {
		t.Fatalf("making bucket %s: HTTP %d", name, status)
	}
}

// S3Request makes one signed request, and returns the answer's status.
func S3Request(t testing.TB, method, url, body string) int {
	t.Helper()
	req, err := http.NewRequest(method, url, strings.NewReader(body))
	fatal.If(t, err)
	req.Header.Set("X-Amz-Content-Sha256", fmt.Sprintf("%x", sha256.Sum256([]byte(body))))
	signS3(req)
	resp, err := http.DefaultClient.Do(req)
	fatal.If(t, err)
	resp.Body.Close()
	return resp.StatusCode
}

// signS3 signs r with the keys that every S3Server takes.
func signS3(r *http.Request) {
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	keys := aws.Credentials{AccessKeyID: AccessKey, SecretAccessKey: SecretKey}
	_ = signer.SignHTTP(r.Context(), keys, r, r.Header.Get("X-Amz-Content-Sha256"), "s3", "us-east-1", time.Now()) // it only hashes
}
