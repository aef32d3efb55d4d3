// Package testbin builds the tools for tests and benchmarks that run them as a user would.
package testbin

import (
	"fmt"
	"os"
	"os/exec"
)

// Build returns a directory that holds sbxbuild, sbxpull and sbxagent: dir, into
// which it builds them, or $SBX_TEST_BIN, since compiling in the lab takes minutes.
func Build(dir string) (string, error) {
	if prebuilt := os.Getenv("SBX_TEST_BIN"); prebuilt != "" {
		return prebuilt, nil
	}
	if out, err := exec.Command("go", "build", "-o", dir+"/", "github.com/sbxkit/sbxkit/cmd/...").CombinedOutput(); err != nil {
		return "", fmt.Errorf("building the tools: %w\n%s", err, out)
	}
	return dir, nil
}

// Isolate keeps this process and its children from the user's credentials and
// proxies, from any metadata service, and from a CI system's own files.
func Isolate(emptyDir string) error {
	for _, name := range []string{
		"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy",
		"AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "GITHUB_STEP_SUMMARY", "SBX_AGENT",
	} {
		if err := os.Unsetenv(name); err != nil {
			return err
		}
	}
	for name, value := range map[string]string{
		"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
		"AWS_ACCESS_KEY_ID": "unset", "AWS_SECRET_ACCESS_KEY": "unset", "DOCKER_CONFIG": emptyDir,
	} {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	return nil
}
