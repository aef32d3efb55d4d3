package kube

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/app/gate/tenant"
)

const group = "sbxkit.github.io"

var (
	ours = schema.GroupVersion{Group: group, Version: "v1alpha1"}
	core = schema.GroupVersion{Version: "v1"}
)

// records is one of our kinds, whose spec is a T.
func records[T any](c connection, kind, plural string) *resource[T] {
	return &resource[T]{
		connection: c, kind: kind, gvr: ours.WithResource(plural),
		decode: func(o object) (value T, err error) {
			err = json.Unmarshal(o.Spec, &value)
			return value, err
		},
		encode: func(value T, o *object) (err error) {
			o.Spec, err = json.Marshal(value)
			return err
		},
	}
}

// ofMachine makes Kubernetes delete a record with the Node of the same name.
func ofMachine[T any](r *resource[T], uid func(T) string) *resource[T] {
	encode := r.encode
	r.encode = func(value T, o *object) error {
		if uid := uid(value); uid != "" {
			o.OwnerReferences = []metav1.OwnerReference{{APIVersion: core.String(), Kind: "Node", Name: o.Name, UID: types.UID(uid)}}
		}
		return encode(value, o)
	}
	return r
}

func (c connection) members() *resource[cluster.Member] {
	return ofMachine(records[cluster.Member](c, cluster.KindMember, "sandboxnodes"), func(m cluster.Member) string { return m.MachineUID })
}

func (c connection) assignments() *resource[cluster.Assignment] {
	return ofMachine(records[cluster.Assignment](c, "NodeAssignment", "nodeassignments"), func(a cluster.Assignment) string { return a.MachineUID })
}

func (c connection) machines() *resource[cluster.Machine] {
	c.namespace = ""
	return &resource[cluster.Machine]{
		connection: c, kind: "Node", gvr: core.WithResource("nodes"),
		decode: func(o object) (cluster.Machine, error) {
			var spec struct{ Unschedulable bool }
			err := json.Unmarshal(o.Spec, &spec)
			return cluster.Machine{UID: string(o.UID), Labels: o.Labels, Cordoned: spec.Unschedulable}, err
		},
		encode: func(cluster.Machine, *object) error { return errors.New("a Node is for Kubernetes to write") },
	}
}

func (c connection) templates() *resource[cluster.Template] {
	return &resource[cluster.Template]{
		connection: c, kind: cluster.KindTemplate, gvr: ours.WithResource("sandboxtemplates"), subresources: []string{"status"},
		decode: func(o object) (cluster.Template, error) {
			t := cluster.Template{UID: string(o.UID), Generation: o.Generation}
			err := json.Unmarshal(o.Spec, &t.Spec)
			if err == nil && o.Status != nil {
				err = json.Unmarshal(o.Status, &t.Status)
			}
			return t, err
		},
		encode: func(t cluster.Template, o *object) (err error) {
			o.Status, err = json.Marshal(t.Status)
			return err
		},
	}
}

func (c connection) keys() *resource[tenant.Key] {
	const field = "key.json"
	c.namespace += keysSuffix
	return &resource[tenant.Key]{
		connection: c, kind: "Secret", gvr: core.WithResource("secrets"), selector: tenantLabel,
		objectName: func(name string) string {
			if validation.IsDNS1123Label(name) == nil {
				return name
			}
			return fmt.Sprintf("key.%.10x", sha256.Sum256([]byte(name)))
		},
		decode: func(o object) (key tenant.Key, _ error) {
			err := json.Unmarshal(o.Data[field], &key)
			if err = cmp.Or(err, key.Check()); err == nil {
				return key, nil
			}
			// Were it left out, its tenant's sandboxes would be ended for a slip of the hand.
			c.log.Warn(fmt.Sprintf("the Secret %s/%s is damaged, and opens nothing until it is mended", c.namespace, o.Name), "error", err)
			id := o.Labels[tenantLabel]
			key = tenant.Key{Tenant: tenant.Tenant{ID: id, Name: o.Name}, Hash: (id + strings.Repeat("0", 64))[:64]}
			return key, key.Check()
		},
		encode: func(key tenant.Key, o *object) error {
			data, err := json.Marshal(key)
			o.Labels, o.Data = map[string]string{tenantLabel: key.ID}, map[string][]byte{field: data}
			return err
		},
	}
}

func (c connection) leases() *resource[cluster.Lease] {
	type spec struct {
		Holder   string           `json:"holderIdentity"`
		Duration int              `json:"leaseDurationSeconds"`
		Renewed  metav1.MicroTime `json:"renewTime"`
	}
	return &resource[cluster.Lease]{
		connection: c, kind: "Lease", gvr: schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"},
		decode: func(o object) (cluster.Lease, error) {
			var s spec
			err := json.Unmarshal(o.Spec, &s)
			return cluster.Lease{Holder: s.Holder}, err
		},
		encode: func(lease cluster.Lease, o *object) (err error) {
			o.Spec, err = json.Marshal(spec{lease.Holder, int(cluster.LeaseDuration.Seconds()), metav1.NowMicro()})
			return err
		},
	}
}
