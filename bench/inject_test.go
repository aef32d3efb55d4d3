package bench

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// BenchmarkInjectedDownload has curl in one guest fetch from two loopback servers, of which one gets a header.
func BenchmarkInjectedDownload(b *testing.B) {
	const size = 16 << 20
	config, root := testserver.TLSFor(b, "host.sbx.internal")
	b.Setenv("SSL_CERT_FILE", root)
	serve := func(want string) (entry string) {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			for block, left := make([]byte, 1<<20), size; left > 0 && r.Header.Get("Key") == want; left -= len(block) {
				_, _ = w.Write(block)
			}
		}))
		server.TLS, server.EnableHTTP2 = config, true
		server.StartTLS()
		b.Cleanup(server.Close)
		return fmt.Sprint("host.sbx.internal:", server.Listener.Addr().(*net.TCPAddr).Port)
	}
	injected, plain := serve("value"), serve("")
	id := run(b, tool(benchHome, "sbxpull", "start", shipped(b, "terminal"), "--allow", injected, "--allow", plain,
		"--inject", "host="+injected+",header=Key,cmd=echo value"))
	defer run(b, tool(benchHome, "sbxpull", "stop", id))
	download := func(entry, protocol string) func() time.Duration {
		return func() time.Duration {
			curl := tool(benchHome, "sbxpull", "exec", id, "--", "curl", "-fsSk", protocol, "-o", "/dev/null", "-w", "%{size_download}", "https://"+entry)
			return timed(func() {
				if got := run(b, curl); got != strconv.Itoa(size) {
					b.Fatalf("%s gave %s bytes", entry, got)
				}
			})
		}
	}
	times := medians(3, download(injected, "--http1.1"), download(plain, "--http1.1"), download(injected, "--http2"), download(plain, "--http2"))
	compareTimes(b, "An injected HTTPS download of 16 MiB, HTTP/1.1", times[0], "without injection", times[1], 1.5)
	compareTimes(b, "The same over HTTP/2", times[2], "without injection", times[3], 1.5)
}
