// Package cluster is what the processes of a fleet know of each other: members,
// keys, templates, and who holds a sandbox that has moved. It imports no Kubernetes.
// Package kube keeps these records in an API server.
//
// Each process reads from views in its own memory, which a watch keeps up to date. So
// a claim makes no call to the API server, and goes on while there is none.
//
// The chart runs these, and probes /healthz and /readyz on the status address:
//
//	sbxgate node  --in-cluster --secrets DIR --status-address :9464 --listen :7443 --advertise IP:7443 --name NODE --drain-timeout D
//	sbxgate serve --in-cluster --secrets DIR --status-address :9464 --listen :3000
//
// DIR holds the files that are named below.
package cluster

// The files of a process's Secret.
const (
	// CAFile is the fleet's authority, which signed the two certificates and no other.
	CAFile = "ca.crt"
	// CertFile and KeyFile are for mutual TLS, as NodeName or as GatewayName.
	CertFile = "tls.crt"
	KeyFile  = "tls.key"
	// SealFile is 64 random letters and digits, from which the key that seals records is
	// derived. Only nodes have it.
	SealFile = "seal.key"
	// SignFile signs snapshots, and is not trusted for the operator's templates. It is
	// an unencrypted ECDSA key in PEM, which only nodes have.
	SignFile = "sign.key"
)

// The common name, and the one DNS name, of each certificate.
const (
	NodeName    = "sbxkit-node"
	GatewayName = "sbxkit-gateway"
)
