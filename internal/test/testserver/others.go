package testserver

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// These servers are slow to install or to start, so only soak tests use them.

func soakTool(t testing.TB, name string) string {
	t.Helper()
	binary, err := exec.LookPath(name)
	if err != nil {
		t.Skipf("%s is not installed: run scripts/install-tools soak", name)
	}
	return binary
}

func freePort(t testing.TB) string {
	_, port, _ := net.SplitHostPort(FreeAddress(t))
	return port
}

func writeConfig(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "config")
	fatal.If(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// SeaweedFS is S3 with that server.
func SeaweedFS(t testing.TB) *S3Server {
	binary, dir := soakTool(t, "weed"), t.TempDir()
	users := writeConfig(t, fmt.Sprintf(
		`{"identities":[{"name":"test","credentials":[{"accessKey":%q,"secretKey":%q}],"actions":["Admin","Read","Write","List"]}]}`, AccessKey, SecretKey))
	stop, addr := serve(t, "/", func(addr string) *exec.Cmd {
		_, port, _ := net.SplitHostPort(addr)
		cmd := exec.Command(binary, "server", "-dir", dir, "-ip", "127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB", "256",
			"-volume.max", "32", "-s3", "-s3.config", users, "-s3.port", port, "-s3.port.iceberg", "0", "-s3.port.grpc", freePort(t),
			"-s3.localSocket", "s3.sock", "-filer.localSocket", "filer.sock")
		for _, part := range []string{"master", "volume", "filer"} {
			cmd.Args = append(cmd.Args, "-"+part+".port", freePort(t), "-"+part+".port.grpc", freePort(t))
		}
		cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir, "TMPDIR=" + dir}
		return cmd
	})
	s := (&S3Server{URL: "http://" + addr, Stop: stop}).prepare(t)
	// It takes objects only once its volume server has reported in.
	for deadline := time.Now().Add(time.Minute); S3Request(t, http.MethodPut, s.URL+"/"+Bucket+"/ready", "yes") != http.StatusOK; {
		if time.Now().After(deadline) {
			t.Fatal("SeaweedFS takes no object")
		}
		time.Sleep(100 * time.Millisecond)
	}
	return s
}

// Garage is S3 with that server, which ignores conditions on writes.
func Garage(t testing.TB) *S3Server {
	binary, dir := soakTool(t, "garage"), t.TempDir()
	var config string
	stop, addr := serve(t, "/", func(addr string) *exec.Cmd {
		config = writeConfig(t, fmt.Sprintf(`metadata_dir = %q
data_dir = %q
replication_factor = 1
rpc_bind_addr = %[3]q
rpc_public_addr = %[3]q
rpc_secret = %q
[s3_api]
s3_region = "us-east-1"
api_bind_addr = %q
`, dir+"/meta", dir+"/data", FreeAddress(t), strings.Repeat("5b", 32), addr))
		cmd := exec.Command(binary, "-c", config, "server")
		cmd.Env = []string{"RUST_LOG=error"}
		return cmd
	})
	garage := func(args ...string) string {
		cmd := exec.Command(binary, append([]string{"-c", config}, args...)...)
		cmd.Env = []string{"RUST_LOG=error"}
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("garage %v: %v\n%s", args, err, out)
		}
		return string(out)
	}
	node, _, _ := strings.Cut(garage("node", "id", "-q"), "@")
	garage("layout", "assign", "-z", "test", "-c", "1G", node)
	garage("layout", "apply", "--version", "1")
	garage("key", "import", "--yes", AccessKey, SecretKey)
	garage("key", "allow", "--create-bucket", AccessKey)
	return (&S3Server{URL: "http://" + addr, Stop: stop}).prepare(t)
}

// Moto is S3 with that imitation of AWS, which is STS too. It checks no signature.
func Moto(t testing.TB) *S3Server {
	binary, home := soakTool(t, "moto_server"), t.TempDir()
	stop, addr := serve(t, "/moto-api/", func(addr string) *exec.Cmd {
		host, port, _ := net.SplitHostPort(addr)
		cmd := exec.Command(binary, "-H", host, "-p", port)
		cmd.Env = []string{"HOME=" + home, "AWS_EC2_METADATA_DISABLED=true"}
		return cmd
	})
	return (&S3Server{URL: "http://" + addr, Fake: true, Stop: stop}).prepare(t)
}
