package testserver

import (
	"fmt"
	"net/http/httptest"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// RegistryOptions adjust a registry. With none, it is open to all.
type RegistryOptions struct {
	// Version3 picks distribution 3, which deletes by tag, in place of 2.
	Version3 bool
	// Upstream is the URL of a registry of which this is a pull-through cache.
	Upstream string
	// NoDelete turns deletion off, as it is in a registry's default set-up.
	NoDelete bool
	// TokenLife, if set, makes it ask for bearer tokens that last so long.
	TokenLife time.Duration
	// Password, if set, makes it ask for that and User: for tokens if it has
	// them, else in each request.
	Password string
	// RedirectLife, if set, sends reads of blobs to a second server, by signed
	// URLs that last so long. That server refuses HEAD and Authorization.
	RedirectLife time.Duration
	// MaxBlobSize, if set, refuses larger uploads.
	MaxBlobSize int64
}

// RegistryServer is the distribution project's registry.
type RegistryServer struct {
	URL  string
	Host string // HOST:PORT
	// Dir holds its storage.
	Dir string
	// Stop ends the server early.
	Stop func()
}

// Registry starts a registry, or skips the test where none is installed.
func Registry(t testing.TB, options ...RegistryOptions) *RegistryServer {
	t.Helper()
	opts := append(options, RegistryOptions{})[0]
	binary, err := exec.LookPath("docker-registry")
	if opts.Version3 {
		binary = soakTool(t, "registry")
	} else if err != nil {
		t.Skip("docker-registry is not installed: run scripts/install-tools")
	}
	dir := t.TempDir()
	stop, addr := serve(t, "/v2/", func(addr string) *exec.Cmd {
		cmd := exec.Command(binary, "serve", writeConfig(t, registryConfig(addr, dir, opts)))
		cmd.Env = []string{"OTEL_TRACES_EXPORTER=none"}
		return cmd
	})
	s := &RegistryServer{URL: "http://" + addr, Host: addr, Dir: dir, Stop: stop}
	if opts.TokenLife == 0 && opts.Password == "" && opts.RedirectLife == 0 && opts.MaxBlobSize == 0 {
		return s
	}
	front := httptest.NewServer(newFront(t, s.URL, opts))
	t.Cleanup(front.Close)
	s.URL, s.Host = front.URL, strings.TrimPrefix(front.URL, "http://")
	return s
}

// Ref returns the reference to rest, such as "name:tag", in the registry.
func (s *RegistryServer) Ref(rest string) string { return s.Host + "/" + rest }

func registryConfig(addr, dir string, opts RegistryOptions) string {
	config := fmt.Sprintf(`version: 0.1
log: {level: error, accesslog: {disabled: true}}
http: {addr: %q, secret: test}
storage:
  filesystem: {rootdirectory: %q}
  delete: {enabled: %t}
`, addr, dir, !opts.NoDelete)
	if opts.Upstream != "" {
		config += fmt.Sprintf("proxy: {remoteurl: %q}\n", opts.Upstream)
	}
	return config
}
