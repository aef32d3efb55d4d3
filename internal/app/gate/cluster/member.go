package cluster

import (
	"crypto/sha256"
	"encoding/base32"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/vm/platform"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// Member is what a node publishes of itself.
type Member struct {
	// Name, MachineUID and Labels are its Machine's.
	Name       string            `json:"name"`
	MachineUID string            `json:"machineUID,omitempty"`
	Labels     map[string]string `json:"labels,omitempty"`
	// Address is the HOST:PORT on which it serves gateways.
	Address string           `json:"address"`
	Profile platform.Profile `json:"profile"`
	// AllowEmulated and AllowOtherHost are as in platform.Overrides.
	AllowEmulated  bool `json:"allowEmulated,omitempty"`
	AllowOtherHost bool `json:"allowOtherHost,omitempty"`
	// Draining means that it takes no claims. It may still hold sandboxes.
	Draining bool `json:"draining"`
	// Drained means that it holds none either, running or paused.
	Drained bool `json:"drained"`
	Room    Room `json:"room"`
	// Templates are the operator's, by name.
	Templates map[string]Report `json:"templates,omitempty"`
	// Uses go by tenants' IDs.
	Uses map[string]Use `json:"uses,omitempty"`
	// Renewed is by its own clock, so nothing that must be right goes by it.
	Renewed time.Time `json:"renewed"`
}

// Accepts reports whether the node can restore what was made on a platform.
func (m *Member) Accepts(p snapshotfmt.Platform) bool {
	return m.Profile.Accepts(p, platform.Overrides{AllowEmulated: m.AllowEmulated, AllowOtherHost: m.AllowOtherHost}) == nil
}

// Room guides placement. Only the node can say whether one more sandbox fits.
type Room struct {
	// Memory is the bytes that new sandboxes could take.
	Memory int64 `json:"memory"`
	// Full means that some limit, of whatever kind, is reached.
	Full bool `json:"full,omitempty"`
	// Running counts sandboxes that are in use.
	Running int `json:"running"`
}

// Use is what a tenant has, as in service.Use.
type Use struct {
	Running int   `json:"running,omitempty"`
	Paused  int   `json:"paused,omitempty"`
	Memory  int64 `json:"memory,omitempty"`
}

func (u Use) plus(sign int, v Use) Use {
	return Use{u.Running + sign*v.Running, u.Paused + sign*v.Paused, u.Memory + int64(sign)*v.Memory}
}

// TagLength is the length of every Tag.
const TagLength = 8

// Tag stands for a node in a sandbox's ID. It is lower-case letters and digits.
func Tag(node string) string {
	sum := sha256.Sum256([]byte(node))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:5]))
}
