// Package testbin builds the tools for tests and benchmarks that run them as a user would.
package testbin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/sbxkit/sbxkit/internal/test/kerneltest"
)

// SetUp returns a directory with the tools, and gives this process and its
// children a guest kernel and an isolated environment. dir is an empty directory.
func SetUp(dir string) (string, error) {
	bin, err := build(dir)
	if err != nil {
		return "", err
	}
	kernel, err := kerneltest.Find(context.Background())
	if err != nil {
		return "", err
	}
	return bin, errors.Join(os.Setenv("SBX_KERNEL", kernel.Path), isolate(dir))
}

// build returns a directory that holds sbxbuild, sbxpull and sbxagent: dir, into
// which it builds them, or $SBX_TEST_BIN, since compiling in the lab takes minutes.
func build(dir string) (string, error) {
	if prebuilt := os.Getenv("SBX_TEST_BIN"); prebuilt != "" {
		return prebuilt, nil
	}
	if out, err := exec.Command("go", "build", "-o", dir+"/", "github.com/sbxkit/sbxkit/cmd/...").CombinedOutput(); err != nil {
		return "", fmt.Errorf("building the tools: %w\n%s", err, out)
	}
	return dir, nil
}

// isolate keeps this process and its children from the user's credentials and
// proxies, from any metadata service, and from a CI system's own files.
func isolate(emptyDir string) error {
	for _, name := range []string{
		"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy",
		"AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "GITHUB_STEP_SUMMARY", "SBX_AGENT",
		"AWS_DEFAULT_PROFILE", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "AWS_ENDPOINT_URL_STS", "AWS_WEB_IDENTITY_TOKEN_FILE",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI",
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
