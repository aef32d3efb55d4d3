// Command simnodes is many nodes that run no guests, for the benchmark of placement.
// Each joins a real API server, follows its assignment, and grants every create. It
// is a program of its own so that the benchmarks do not link Kubernetes.
//
//	simnodes KUBECONFIG SECRETS COUNT
package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"log"
	"net/http"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/fleet"
	"github.com/sbxkit/sbxkit/internal/app/gate/kube"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/internal/base/home"
	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/internal/test/clustertest"
	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/vm/platform"
)

func main() {
	ctx, c := context.Background(), fatal.Must(kube.Open(kube.Config{Kubeconfig: os.Args[1]}))
	mutual, profile := fatal.Must(fleet.NodeTLS(os.Args[2])), fatal.Must(platform.HostProfile(fatal.Must(home.Find(""))))
	var tenants []string
	for _, key := range fatal.Must(cluster.Watch(ctx, c.Keys)).List() {
		tenants = append(tenants, key.Value.ID)
	}
	var joining errgroup.Group
	joining.SetLimit(16)
	for i := range fatal.Must(strconv.Atoi(os.Args[3])) {
		listener := fatal.Must(tls.Listen("tcp", "127.0.0.1:0", mutual))
		n := &node{name: fmt.Sprint("node", i), address: listener.Addr().String(), profile: profile, tenants: tenants}
		go func() { log.Fatal(http.Serve(listener, n)) }()
		joining.Go(func() error {
			return clustertest.Simulate(ctx, c, n.name, n.describe, func(string) bool { return true })
		})
	}
	fatal.Must(0, joining.Wait())
	fmt.Println("joined")
	select {}
}

type node struct {
	name, address string
	profile       platform.Profile
	tenants       []string

	mu      sync.Mutex
	running int
}

// describe deals the node's sandboxes out among the tenants.
func (n *node) describe(m *cluster.Member) {
	const each = 512 * units.MiB
	n.mu.Lock()
	defer n.mu.Unlock()
	m.Address, m.Profile, m.Uses = n.address, n.profile, map[string]cluster.Use{}
	m.Room = cluster.Room{Memory: units.TiB - int64(n.running)*each, Running: n.running}
	for i := range n.running {
		id := n.tenants[i%len(n.tenants)]
		m.Uses[id] = cluster.Use{Running: m.Uses[id].Running + 1, Memory: m.Uses[id].Memory + each}
	}
}

func (n *node) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	n.mu.Lock()
	n.running++
	n.mu.Unlock()
	_ = api.Reply(w, http.StatusCreated, map[string]string{"sandboxID": service.NewID() + cluster.Tag(n.name)}) // the gateway has gone
}
