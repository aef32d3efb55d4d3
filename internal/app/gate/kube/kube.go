// Package kube keeps a fleet's records in a Kubernetes API server.
//
// It uses client-go's dynamic client and reflector, and none of the generated types.
// Those, which controller-runtime and client-go's leader election both import, are
// five times the code to compile, and register themselves in every process that starts.
package kube

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
	"github.com/sbxkit/sbxkit/internal/base/logging"
	"github.com/sbxkit/sbxkit/internal/base/version"
)

const (
	// DefaultNamespace is for a kubeconfig that names none.
	DefaultNamespace = "sbxkit"
	// keysSuffix names the namespace of tenants' keys. They have their own, since
	// whoever may watch some of a namespace's Secrets may read them all.
	keysSuffix       = "-keys"
	podNamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
)

// Config says how to reach the API server.
type Config struct {
	// Kubeconfig is a file. If it is empty, the pod's service account serves.
	Kubeconfig string
	// Namespace is the chart's. The default is the kubeconfig's, or the pod's.
	Namespace string
	Log       *slog.Logger
}

// Open makes no call yet.
func Open(config Config) (*cluster.Cluster, error) {
	server, namespace, err := load(config.Kubeconfig)
	if err != nil {
		return nil, errkind.Invalid(err)
	}
	// The server shares itself out fairly, and a limit here would only delay a drain.
	server.UserAgent, server.QPS = "sbxgate/"+version.String(), -1
	client, err := dynamic.NewForConfig(server)
	if err != nil {
		return nil, errkind.Invalid(err)
	}
	c := connection{client, cmp.Or(config.Namespace, namespace), cmp.Or(config.Log, logging.Discard)}
	return &cluster.Cluster{
		Machines: c.machines(), Members: c.members(), Assignments: c.assignments(), Templates: c.templates(), Keys: c.keys(), Leases: c.leases(),
		Owned:    records[cluster.Owned](c, "TenantTemplate", "tenanttemplates"),
		Moved:    records[cluster.Moved](c, "MovedSandbox", "movedsandboxes"),
		Announce: c.announce, Log: c.log,
	}, nil
}

type connection struct {
	client    dynamic.Interface
	namespace string
	log       *slog.Logger
}

func load(kubeconfig string) (_ *rest.Config, namespace string, _ error) {
	if kubeconfig == "" {
		server, err := rest.InClusterConfig()
		if errors.Is(err, rest.ErrNotInCluster) {
			return nil, "", errors.New("this process is not in a pod: give --kubeconfig FILE")
		}
		name, unread := os.ReadFile(podNamespaceFile)
		return server, strings.TrimSpace(string(name)), errors.Join(err, unread)
	}
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}).Load()
	if err != nil {
		return nil, "", fmt.Errorf("reading the kubeconfig: %w", err)
	}
	current := file.Contexts[file.CurrentContext]
	if current == nil {
		return nil, "", fmt.Errorf("%s has no current context: choose one with `kubectl config use-context`", kubeconfig)
	}
	server, err := clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if err != nil {
		return nil, "", fmt.Errorf("reading %s: %w", kubeconfig, err)
	}
	return server, cmp.Or(current.Namespace, DefaultNamespace), nil
}
