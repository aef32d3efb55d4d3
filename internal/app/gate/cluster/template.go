package cluster

import (
	"time"
)

// Template is a SandboxTemplate.
type Template struct {
	UID        string
	Generation int64
	Spec       TemplateSpec
	Status     TemplateStatus
}

// TemplateSpec is what the operator wants.
type TemplateSpec struct {
	Ref  string `json:"ref"`
	Pool int    `json:"pool"`
	// Warm is a host.Warmth.
	Warm         string            `json:"warm,omitempty"`
	NodeSelector map[string]string `json:"nodeSelector,omitempty"`
	Rollout      Rollout           `json:"rollout,omitzero"`
	// PollSeconds is how often the store is asked whether the tag has moved.
	PollSeconds int `json:"pollSeconds,omitempty"`
}

// Rollout says how many nodes try a new version at once, after the first has passed.
type Rollout struct {
	// Percent is of the selected nodes, and is at least one of them.
	Percent int `json:"percent,omitempty"`
	// MaxNodes is a ceiling on that.
	MaxNodes int `json:"maxNodes,omitempty"`
}

// TemplateStatus is what has become of it. A version is a reference with a digest.
type TemplateStatus struct {
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
	// Target is the version that the reference names, and Digest is its digest.
	Target string `json:"target,omitempty"`
	Digest string `json:"digest,omitempty"`
	// Stable is the last version whose rollout ended. A node that joins starts with it.
	Stable string `json:"stable,omitempty"`
	// HaltedOn is the node on which Target did not restore.
	HaltedOn string `json:"haltedOn,omitempty"`
	// Of the Selected nodes, the Ready serve some version, and the Updated serve Target.
	Selected   int         `json:"selected"`
	Ready      int         `json:"ready"`
	Updated    int         `json:"updated"`
	Versions   []Served    `json:"versions,omitempty"`
	Problems   []Problem   `json:"problems,omitempty"`
	Conditions []Condition `json:"conditions,omitempty"`
}

// Served counts the nodes on one digest.
type Served struct {
	Digest string `json:"digest"`
	Nodes  int    `json:"nodes"`
}

// Problem counts the nodes that do not serve the target for one reason.
type Problem struct {
	Reason string `json:"reason"`
	Nodes  int    `json:"nodes"`
	// Examples are the first few of them, and Message is the first one's.
	Examples []string `json:"examples"`
	Message  string   `json:"message,omitempty"`
}

// Condition has the form of Kubernetes' conditions.
type Condition struct {
	Type               string    `json:"type"`
	Status             string    `json:"status"`
	Reason             string    `json:"reason"`
	Message            string    `json:"message"`
	ObservedGeneration int64     `json:"observedGeneration,omitempty"`
	LastTransitionTime time.Time `json:"lastTransitionTime"`
}

// Assignment is what the controller wants of one node. Each node watches only its
// own, so a rollout costs the API server no more for each node as the fleet grows.
type Assignment struct {
	// MachineUID is the Machine with which the record is deleted.
	MachineUID string `json:"machineUID,omitempty"`
	// Templates go by their names.
	Templates map[string]Assigned `json:"templates,omitempty"`
}

// Assigned is one template on one node.
type Assigned struct {
	// Version is to be served. Fallback serves until it does, also after a restart.
	Version  string `json:"version"`
	Fallback string `json:"fallback,omitempty"`
	Pool     int    `json:"pool,omitempty"`
	Warm     string `json:"warm,omitempty"`
}

// Report is a node's word on one template.
type Report struct {
	// Version has restored here, and serves claims. It is empty if none has.
	Version string `json:"version,omitempty"`
	// Memory is what a guest of that version sees, and Idle how many wait in its pool.
	Memory int64 `json:"memory,omitempty"`
	Idle   int   `json:"idle,omitempty"`
	// Failed is the assigned version, if it did not restore, for this Reason.
	Failed  string `json:"failed,omitempty"`
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
}
