package cluster

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Machine is what Kubernetes says of a node.
type Machine struct {
	UID      string
	Labels   map[string]string
	Cordoned bool
}

// Owned is a tenant's template or snapshot, which serves on every node that fits.
type Owned struct {
	// Tenant, Names, Ref, Sandbox, Size and Created are as in service.Template.
	Tenant  string    `json:"tenant"`
	Names   []string  `json:"names"`
	Ref     string    `json:"ref"`
	Sandbox string    `json:"sandbox,omitempty"`
	Size    int64     `json:"size"`
	Created time.Time `json:"created"`
	// Platform and Memory are for a Need.
	Platform *snapshotfmt.Platform `json:"platform,omitempty"`
	Memory   int64                 `json:"memory,omitempty"`
}

// TenantID implements Tenanted.
func (o Owned) TenantID() string { return o.Tenant }

// Moved is a sandbox that has left the node that started it. A node wins it by a
// Swap that sets Node, and nothing but another Swap ever takes it away.
type Moved struct {
	Tenant string `json:"tenant"`
	// Ref is where it was last stored.
	Ref string `json:"ref"`
	// Node holds it. It is empty while the sandbox lies in the store for any node to win.
	Node string `json:"node,omitempty"`
	// Ends is when its time runs out, if it ever does.
	Ends time.Time `json:"ends,omitzero"`
	// Platform and Memory are for a Need.
	Platform *snapshotfmt.Platform `json:"platform,omitempty"`
	Memory   int64                 `json:"memory,omitempty"`
}

// TenantID implements Tenanted.
func (m Moved) TenantID() string { return m.Tenant }

// MovedName names a sandbox's record without telling its ID, which opens its ports.
func MovedName(id string) string {
	sum := sha256.Sum256([]byte(id))
	return hex.EncodeToString(sum[:16])
}
