package s3store

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"
)

// No request is made here.
func TestAddresses(t *testing.T) {
	config := filepath.Join(t.TempDir(), "config")
	profiles := "\ufeff[default]\r\nregion = eu-west-2\r\ns3 =\r\n  max_bandwidth = 1\r\n[profile lab]\r\nendpoint_url = http://127.0.0.1:9000/s3/\r\n[profile china]\r\nregion=cn-north-1\r\n" +
		"[profile oss]\nendpoint_url = https://oss.example\ns3 =\n  addressing_style = Virtual\n[profile old]\ns3 =\n\taddressing_style=path\n" +
		"[profile split]\nservices = own\n[services own]\ns3 =\n  endpoint_url = https://s3.example\n"
	if err := os.WriteFile(config, []byte(profiles), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("AWS_CONFIG_FILE", config)
	for _, name := range []string{"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_CA_BUNDLE", "AWS_DEFAULT_PROFILE"} {
		t.Setenv(name, "")
	}
	for _, c := range []struct{ profile, bucket, want string }{
		{"", "b", "https://b.s3.eu-west-2.amazonaws.com/a%20b%2B/c"},
		{"", "b.c", "https://s3.eu-west-2.amazonaws.com/b.c/a%20b%2B/c"},
		{"china", "b", "https://b.s3.cn-north-1.amazonaws.com.cn/a%20b%2B/c"},
		{"oss", "b", "https://b.oss.example/a%20b%2B/c"},
		{"old", "b", "https://s3.us-east-1.amazonaws.com/b/a%20b%2B/c"},
		{"split", "b", "https://s3.example/b/a%20b%2B/c"},
		{"lab", "b", "http://127.0.0.1:9000/s3/b/a%20b%2B/c"},
	} {
		t.Setenv("AWS_PROFILE", c.profile)
		b, err := newBucket(nil, "", c.bucket)
		if err != nil {
			t.Fatal(err)
		}
		if got := b.url(newRequest(http.MethodGet, "a b+/c"), *b.region.Load()).String(); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
	if _, err := newBucket(nil, "minio:9000", "b"); err == nil {
		t.Error("an endpoint with no scheme was taken")
	}
}
