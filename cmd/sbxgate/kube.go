package main

import (
	"log/slog"

	"github.com/spf13/pflag"

	"github.com/sbxkit/sbxkit/internal/app/cli"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/kube"
)

// clusterFlags lead to a fleet's API server.
type clusterFlags struct {
	kube.Config
	inCluster bool
}

func addClusterFlags(flags *pflag.FlagSet) *clusterFlags {
	c := &clusterFlags{}
	flags.StringVar(&c.Kubeconfig, "kubeconfig", "", "the fleet is in the Kubernetes cluster of `FILE`")
	flags.BoolVar(&c.inCluster, "in-cluster", false, "the fleet is in this pod's cluster")
	flags.StringVarP(&c.Namespace, "namespace", "n", "", "the chart's namespace (default: the kubeconfig's or the pod's, else "+kube.DefaultNamespace+")")
	return c
}

func (c *clusterFlags) given() bool { return c.inCluster || c.Kubeconfig != "" || c.Namespace != "" }

func (c *clusterFlags) open(log *slog.Logger) (*cluster.Cluster, error) {
	if c.inCluster == (c.Kubeconfig != "") {
		return nil, cli.Usagef("give either --kubeconfig FILE or --in-cluster")
	}
	c.Log = log
	return kube.Open(c.Config)
}
