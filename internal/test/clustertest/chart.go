package clustertest

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
)

// Role is one of the chart's two kinds of pod.
type Role string

// The roles.
const (
	Node    Role = "node"
	Gateway Role = "gateway"
)

// Chart returns the chart's directory, from anywhere in the repository.
func Chart(t testing.TB) string {
	t.Helper()
	for dir, _ := os.Getwd(); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		chart := filepath.Join(dir, "deploy", "helm", "sbxkit")
		if _, err := os.Stat(chart); err == nil {
			return chart
		}
	}
	t.Fatal("the chart is not above the working directory")
	return ""
}

// Helm runs a command that must succeed, in the chart's namespace.
func (s *Server) Helm(args ...string) {
	s.t.Helper()
	cmd := exec.Command("helm", append(args, "--kubeconfig", s.Admin, "--namespace", Namespace)...)
	cmd.Env = []string{"HOME=" + s.dir}
	if out, err := cmd.CombinedOutput(); err != nil {
		s.t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
}

// Pod is what tests use of a pod's spec.
type Pod struct {
	ServiceAccountName            string
	TerminationGracePeriodSeconds int
	Containers                    []struct {
		Args         []string
		Env          []struct{ Name, Value string }
		VolumeMounts []struct{ Name, MountPath string }
	}
	Volumes []struct {
		Name      string
		Secret    Projection
		Projected struct{ Sources []struct{ Secret Projection } }
	}
}

// Projection is a Secret's files in a volume.
type Projection struct {
	Name     string
	Optional bool
	Items    []struct{ Key, Path string }
}

// Pod returns a role's pod, as the API server holds it.
func (s *Server) Pod(role Role) Pod {
	s.t.Helper()
	var workload struct {
		Spec struct{ Template struct{ Spec Pod } }
	}
	kind := map[Role]string{Node: "daemonsets", Gateway: "deployments"}[role]
	s.Do(http.MethodGet, "/apis/apps/v1/namespaces/"+Namespace+"/"+kind+"/sbxkit-"+string(role), "", &workload)
	return workload.Spec.Template.Spec
}

// Kubeconfig returns a file with a token of the service account that a role's pods have.
func (s *Server) Kubeconfig(role Role) string {
	s.t.Helper()
	var request struct{ Status struct{ Token string } }
	s.Do(http.MethodPost, Core+"serviceaccounts/"+s.Pod(role).ServiceAccountName+"/token", `{"spec": {"expirationSeconds": 86400}}`, &request)
	return s.kubeconfig(request.Status.Token)
}

// Secrets returns a directory with the files that a role's pods have for --secrets.
func (s *Server) Secrets(role Role) string {
	s.t.Helper()
	dir := s.t.TempDir()
	for _, volume := range s.Pod(role).Volumes {
		for _, source := range volume.Projected.Sources {
			var secret struct{ Data map[string][]byte }
			s.Do(http.MethodGet, Core+"secrets/"+source.Secret.Name, "", &secret)
			for name, data := range secret.Data {
				fatal.If(s.t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
			}
		}
	}
	return dir
}
