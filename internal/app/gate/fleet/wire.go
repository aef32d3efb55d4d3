// Package fleet makes many machines one gateway. A Node is the gateway of one machine,
// which serves only Fronts. A Front keeps nothing: it passes each call to the Node that
// should answer it. docs/fleet.md describes both.
package fleet

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

const (
	// relayHeader holds a relayed in JSON. A request without it is a Front's own.
	relayHeader = "Sbxgate-Relay"
	// outcomeHeader tells a Front that another node may answer better.
	outcomeHeader = "Sbxgate-Outcome"

	// recordTimeout bounds a call to the API server.
	recordTimeout = 5 * time.Second
)

// relayed is what a Front says of a caller's request.
type relayed struct {
	From string `json:"from"`
	TLS  bool   `json:"tls,omitempty"`
	// Sandbox is the id that it is for. Stored says that no node holds that one.
	Sandbox string `json:"sandbox,omitempty"`
	Stored  bool   `json:"stored,omitempty"`
	// Tenant's templates are to be read anew, unless the node knows the one that is Owned.
	Tenant string `json:"tenant,omitempty"`
	Owned  string `json:"owned,omitempty"`
}

// The outcomes. With each, the request has changed nothing.
const (
	// declined means that this node cannot start the sandbox.
	declined = "declined"
	// absent means that it has no such sandbox, and moved that it has just lost it.
	absent = "absent"
	moved  = "moved"
)

type outcomeKey struct{}

// conclude gives an outcome to the request that ctx belongs to, if err is not nil.
func conclude(ctx context.Context, outcome string, err error) error {
	if to, ok := ctx.Value(outcomeKey{}).(*atomic.Value); ok && err != nil {
		to.Store(outcome)
	}
	return err
}

func unavailable(message string) error {
	return &api.Error{Code: http.StatusServiceUnavailable, Message: message, Retry: true}
}

var (
	errMoving   = unavailable("the sandbox is moving to another node")
	errStopping = unavailable("the sandbox is paused on a node that is stopping")
	errNoStore  = api.Errorf(http.StatusNotImplemented, "this fleet keeps no snapshots or builds, since its operator has given it no --store")
	errNoRoom   = &api.Error{Code: http.StatusTooManyRequests, Message: "no node can take the sandbox now", Retry: true}
)

func lost(err error) bool {
	return errors.Is(err, errkind.ErrConflict) || errors.Is(err, errkind.ErrNotFound)
}

// identity reads a process's files anew, so that a renewal needs no restart.
func identity(secrets string) (tls.Certificate, *x509.CertPool, error) {
	pair, err := tls.LoadX509KeyPair(filepath.Join(secrets, cluster.CertFile), filepath.Join(secrets, cluster.KeyFile))
	roots := x509.NewCertPool()
	if err == nil {
		var authority []byte
		if authority, err = os.ReadFile(filepath.Join(secrets, cluster.CAFile)); err == nil && !roots.AppendCertsFromPEM(authority) {
			err = errors.New(cluster.CAFile + " holds no certificate")
		}
	}
	if err != nil {
		err = errkind.Invalid(fmt.Errorf("reading the fleet's certificates from --secrets: %w", err))
	}
	return pair, roots, err
}

// NodeTLS admits only gateways. Another node's certificate does not pass.
func NodeTLS(secrets string) (*tls.Config, error) {
	current := func(*tls.ClientHelloInfo) (*tls.Config, error) {
		pair, roots, err := identity(secrets)
		return &tls.Config{
			MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: roots,
			VerifyConnection: func(s tls.ConnectionState) error { return s.PeerCertificates[0].VerifyHostname(cluster.GatewayName) },
		}, err
	}
	_, err := current(nil)
	return &tls.Config{GetConfigForClient: current}, err
}
