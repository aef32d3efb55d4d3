package clustertest

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testserver"
)

// Namespace is where the chart is installed.
const Namespace = "sbxkit"

// Server is a real etcd and kube-apiserver on loopback, with RBAC. No controller
// manager, scheduler or kubelet runs, so nothing makes pods.
type Server struct {
	// Admin is a kubeconfig that may do anything.
	Admin string

	t                  testing.TB
	dir, address, etcd string
	token              string
	client             *http.Client
	stop               func()
}

// Start returns a server with the chart installed. helmArgs are such as "--set",
// "store.ref=...". It skips the test if a program is missing.
func Start(t testing.TB, helmArgs ...string) *Server {
	t.Helper()
	for _, program := range []string{"etcd", "kube-apiserver", "helm"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not on PATH: run `scripts/install-tools fleet`, and add bin/tools", program)
		}
	}
	s := &Server{t: t, dir: t.TempDir(), token: rand.Text()}
	s.writeCredentials()
	var failure string
	for range 3 { // another test may take a port first
		if failure = cmp.Or(s.startEtcd(), s.startAPI(testserver.FreeAddress(t))); failure == "" {
			s.Admin = s.kubeconfig(s.token)
			s.Helm(append([]string{"install", "sbxkit", Chart(t), "--create-namespace"}, helmArgs...)...)
			return s
		}
	}
	t.Fatal(failure)
	return nil
}

// In returns the same server for a subtest. What Restart starts there ends with the subtest.
func (s *Server) In(t testing.TB) *Server {
	sub := *s
	sub.t = t
	return &sub
}

func (s *Server) write(name string, data []byte) string {
	path := filepath.Join(s.dir, name)
	fatal.If(s.t, os.WriteFile(path, data, 0o600))
	return path
}

func (s *Server) writeCredentials() {
	private := func(name string, key any) {
		der, err := x509.MarshalECPrivateKey(key.(*ecdsa.PrivateKey))
		fatal.If(s.t, err)
		s.write(name, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
	}
	accounts, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	fatal.If(s.t, err)
	private("accounts.key", accounts)
	s.write("tokens.csv", []byte(s.token+",admin,admin,system:masters\n"))

	config, rootFile := testserver.TLSFor(s.t, "localhost")
	private("server.key", config.Certificates[0].PrivateKey)
	root, err := os.ReadFile(rootFile)
	fatal.If(s.t, err)
	s.write("server.crt", root)
	config.Certificates, config.ServerName, config.RootCAs = nil, "localhost", x509.NewCertPool()
	config.RootCAs.AppendCertsFromPEM(root)
	s.client = &http.Client{Transport: &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true}, Timeout: time.Minute}
}

func (s *Server) startEtcd() (failure string) {
	s.etcd = "http://" + testserver.FreeAddress(s.t)
	peer := "http://" + testserver.FreeAddress(s.t)
	_, failure = testserver.Run(s.t, exec.Command("etcd", "--data-dir", s.t.TempDir(), "--unsafe-no-fsync",
		"--listen-client-urls", s.etcd, "--advertise-client-urls", s.etcd,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer,
	), func() bool {
		reply, err := s.client.Get(s.etcd + "/health")
		return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
	})
	return failure
}

func (s *Server) startAPI(address string) (failure string) {
	host, port, _ := net.SplitHostPort(address)
	cmd := exec.Command("kube-apiserver", "--etcd-servers", s.etcd, "--bind-address", host, "--secure-port", port,
		"--advertise-address", host, "--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "10.0.0.0/24",
		"--tls-cert-file", "server.crt", "--tls-private-key-file", "server.key", "--cert-dir", ".",
		"--authorization-mode", "RBAC", "--token-auth-file", "tokens.csv", "--allow-privileged",
		"--service-account-issuer", "https://localhost", "--service-account-key-file", "accounts.key", "--service-account-signing-key-file", "accounts.key")
	cmd.Dir, s.address = s.dir, address
	s.stop, failure = testserver.Run(s.t, cmd, func() bool {
		_, err := s.Call(http.MethodGet, "/readyz", "")
		return err == nil
	})
	return failure
}

// Stop kills the API server. etcd runs on.
func (s *Server) Stop() { s.stop() }

// Restart starts the API server again after Stop, at the same address.
func (s *Server) Restart() {
	s.t.Helper()
	var failure string
	for range 30 { // some connection may have been given the port for a while
		if failure = s.startAPI(s.address); failure == "" {
			return
		}
		time.Sleep(2 * time.Second)
	}
	s.t.Fatal(failure)
}

func (s *Server) kubeconfig(token string) string {
	return s.write(rand.Text()+".kubeconfig", fmt.Appendf(nil, `apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test, namespace: %s}}]
clusters: [{name: test, cluster: {server: "https://%s", tls-server-name: localhost, certificate-authority: server.crt}}]
users: [{name: test, user: {token: %q}}]
`, Namespace, s.address, token))
}
