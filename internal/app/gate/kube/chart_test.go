package kube_test

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/node/config"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/registry/sign"
)

// The other parts show that the accounts may do what they need.
func (f fleet) testAccounts(t *testing.T) {
	const ours = "sbxkit.github.io"
	both, node, gateway := []string{"node", "gateway"}, []string{"node"}, []string{"gateway"}
	for _, refused := range []struct {
		roles                            []string
		verb, group, resource, namespace string
	}{
		{both, "list", "", "secrets", "sbxkit"}, {both, "get", "", "secrets", "sbxkit"}, {both, "create", "", "secrets", "sbxkit-keys"},
		{both, "create", "", "pods", "sbxkit"}, {both, "update", "", "nodes", ""}, {both, "update", ours, "sandboxtemplates", "sbxkit"},
		{both, "list", ours, "sandboxnodes", "default"}, {node, "update", ours, "nodeassignments", "sbxkit"},
		{gateway, "update", ours, "movedsandboxes", "sbxkit"}, {gateway, "update", ours, "sandboxnodes", "sbxkit"}, {gateway, "list", "", "nodes", ""},
	} {
		for _, role := range refused.roles {
			var review struct{ Status struct{ Allowed bool } }
			f.Do(http.MethodPost, "/apis/authorization.k8s.io/v1/subjectaccessreviews", fmt.Sprintf(
				`{"spec": {"user": "system:serviceaccount:sbxkit:sbxkit-%s", "resourceAttributes": {"verb": %q, "group": %q, "resource": %q, "namespace": %q}}}`,
				role, refused.verb, refused.group, refused.resource, refused.namespace), &review)
			if review.Status.Allowed {
				t.Errorf("a %s may %v", role, refused)
			}
		}
	}
}

func files(dir string) map[string]string {
	all := map[string]string{}
	for _, file := range fatal.Must(os.ReadDir(dir)) {
		all[file.Name()] = string(fatal.Must(os.ReadFile(filepath.Join(dir, file.Name()))))
	}
	return all
}

func (f fleet) testSecrets(t *testing.T) {
	node, gateway := files(f.Secrets(clustertest.Node)), files(f.Secrets(clustertest.Gateway))
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(node[cluster.CAFile]))
	for name, has := range map[string]map[string]string{cluster.NodeName: node, cluster.GatewayName: gateway} {
		pair := fatal.Must(tls.X509KeyPair([]byte(has[cluster.CertFile]), []byte(has[cluster.KeyFile])))
		if _, err := pair.Leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: name}); err != nil || has[cluster.CAFile] != node[cluster.CAFile] {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := sign.ParsePrivateKey([]byte(node[cluster.SignFile]), nil); err != nil || len(node[cluster.SealFile]) != 64 || len(gateway) != 3 {
		t.Errorf("a node has %d files and a gateway %d: %v", len(node), len(gateway), err)
	}

	for _, role := range []clustertest.Role{clustertest.Node, clustertest.Gateway} {
		pod, mounted := f.Pod(role), map[string]string{}
		for _, mount := range pod.Containers[0].VolumeMounts {
			mounted[mount.Name] = mount.MountPath
		}
		for _, volume := range pod.Volumes {
			if logins := volume.Secret; logins.Optional && fmt.Sprint(logins.Items) == "[{.dockerconfigjson config.json}]" {
				mounted["DOCKER_CONFIG"] = mounted[volume.Name]
			} else if volume.Projected.Sources != nil {
				mounted["--secrets"] = mounted[volume.Name]
			}
		}
		if c := pod.Containers[0]; !slices.Contains(c.Args, "--secrets="+mounted["--secrets"]) || !strings.Contains(fmt.Sprint(c.Env), "{DOCKER_CONFIG "+mounted["DOCKER_CONFIG"]+"}") {
			t.Errorf("a %s does not look where its Secrets are: %+v", role, pod)
		}
	}
}

func (f fleet) testUpgrade(t *testing.T) {
	before, dir := fmt.Sprint(files(f.Secrets(clustertest.Node)), files(f.Secrets(clustertest.Gateway))), t.TempDir()
	settings := func() (cacheSize int64, trusted string) {
		var files struct{ Data map[string]string }
		f.Do(http.MethodGet, clustertest.Core+"configmaps/sbxkit", "", &files)
		fatal.Must(0, os.WriteFile(dir+"/config.yaml", []byte(files.Data["config.yaml"]), 0o600))
		return fatal.Must(config.Load(fatal.Must(home.Find(dir)))).CacheSize, files.Data["trusted.pub"]
	}
	if size, trusted := settings(); size != config.Default().CacheSize || trusted != "" {
		t.Errorf("the default settings are %d and %q", size, trusted)
	}
	public := fatal.Must(fatal.Must(sign.GenerateKey()).Public().Encode())
	fatal.Must(0, os.WriteFile(dir+"/values.yaml", fmt.Appendf(nil, `
store: {ref: "s3://bucket/a: b"}
allow: ["*", "*.example.com:443"]
trustedKeys: %q
domain: sbx.example.com
privatePorts: true
config: {cache_size: 200GiB}
node: {drainSeconds: 1000000, ipv6: true, maxUnavailable: 10%%, tolerations: [{operator: Exists}]}
gateway: {tlsSecret: public}
`, public), 0o600))
	f.Helm("upgrade", "sbxkit", clustertest.Chart(t), "--values", dir+"/values.yaml")
	if fmt.Sprint(files(f.Secrets(clustertest.Node)), files(f.Secrets(clustertest.Gateway))) != before {
		t.Error("an upgrade changed the certificates or the keys")
	}
	node := f.Pod(clustertest.Node)
	for _, arg := range []string{"--store=s3://bucket/a: b", "--allow=*", "--drain-timeout=1000000s", "--advertise=[$(POD_IP)]:7443", "--key=/etc/sbxkit/trusted.pub"} {
		if !slices.Contains(node.Containers[0].Args, arg) || node.TerminationGracePeriodSeconds <= 1000000 {
			t.Errorf("no %s, or too little grace: %+v", arg, node)
		}
	}
	if size, trusted := settings(); size != 200<<30 || trusted != string(public) {
		t.Errorf("the settings are %d and %q", size, trusted)
	}
}
