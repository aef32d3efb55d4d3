package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
	"github.com/sbxkit/sbxkit/internal/base/errkind"
)

const (
	callTimeout = 10 * time.Second
	tenantLabel = group + "/tenant"
	// nameAnnotation holds a record's name, where its object's is another.
	nameAnnotation = group + "/name"
)

// object has the fields that we use of any kind.
type object struct {
	metav1.TypeMeta
	metav1.ObjectMeta `json:"metadata"`
	Spec              json.RawMessage   `json:"spec,omitempty"`
	Status            json.RawMessage   `json:"status,omitempty"`
	Data              map[string][]byte `json:"data,omitempty"`
}

// resource is a cluster.Backend.
type resource[T any] struct {
	connection
	kind   string
	gvr    schema.GroupVersionResource
	decode func(object) (T, error)
	encode func(T, *object) error
	// The rest are optional. selector has labels that every record has.
	selector     string
	objectName   func(name string) string
	subresources []string
}

func (r *resource[T]) api() dynamic.ResourceInterface {
	return r.client.Resource(r.gvr).Namespace(r.namespace)
}

func (r *resource[T]) nameOf(name string) string {
	if r.objectName != nil {
		return r.objectName(name)
	}
	return name
}

// convert turns one form of an object into another.
func convert(from, to any) error {
	data, err := json.Marshal(from)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, to)
}

func revisionOf(resourceVersion string) uint64 {
	revision, _ := strconv.ParseUint(resourceVersion, 10, 64) // the API promises decimal numbers that grow
	return revision
}

// entry gives the name and the revision even of one that is damaged.
func (r *resource[T]) entry(u *unstructured.Unstructured) (cluster.Entry[T], error) {
	e := cluster.Entry[T]{Name: u.GetName(), Revision: revisionOf(u.GetResourceVersion())}
	if r.objectName != nil {
		e.Name = cmp.Or(u.GetAnnotations()[nameAnnotation], e.Name)
	}
	var o object
	u.SetManagedFields(nil)
	err := convert(u.Object, &o)
	if err == nil {
		e.Value, err = r.decode(o)
	}
	if err != nil {
		return e, fmt.Errorf("the %s %s is damaged: %w", r.kind, u.GetName(), err)
	}
	return e, nil
}

// explain gives an error of the API server's one of our kinds.
func (r *resource[T]) explain(err error) error {
	kind := errkind.ErrTemporary
	switch status, _ := errors.AsType[*apierrors.StatusError](err); {
	case err == nil:
		return nil
	case apierrors.IsNotFound(err):
		if details := status.Status().Details; details == nil || details.Kind != r.gvr.Resource || apierrors.IsUnexpectedServerError(err) {
			return errkind.Mark(fmt.Errorf("the API server has no %s in the namespace %s: install the chart, or name its namespace (%s)",
				r.gvr.Resource, r.namespace, err.Error()), errkind.ErrDenied)
		}
		kind = errkind.ErrNotFound
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		kind = errkind.ErrConflict
	case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
		kind = errkind.ErrDenied
	case apierrors.IsInvalid(err), apierrors.IsBadRequest(err), apierrors.IsRequestEntityTooLargeError(err):
		kind = errkind.ErrRefused
	}
	return errkind.Mark(fmt.Errorf("asking the API server: %w", err), kind)
}

func (r *resource[T]) Read(ctx context.Context, name string) (cluster.Entry[T], error) {
	if name = r.nameOf(name); validation.IsDNS1123Subdomain(name) != nil {
		return cluster.Entry[T]{}, errkind.ErrNotFound
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	u, err := r.api().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return cluster.Entry[T]{}, r.explain(err)
	}
	return r.entry(u)
}

func (r *resource[T]) ReadAll(ctx context.Context, tenant string) (all []cluster.Entry[T], _ error) {
	options := metav1.ListOptions{LabelSelector: r.selector}
	if tenant != "" {
		options.LabelSelector = tenantLabel + "=" + tenant
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	list, err := r.api().List(ctx, options)
	if err != nil {
		return nil, r.explain(err)
	}
	for i := range list.Items {
		if e, ok := r.sound(&list.Items[i]); ok {
			all = append(all, e)
		}
	}
	return all, nil
}

// sound passes over a damaged record, so that it disturbs no other.
func (r *resource[T]) sound(u *unstructured.Unstructured) (cluster.Entry[T], bool) {
	e, err := r.entry(u)
	if err != nil {
		r.log.Warn(err.Error())
	}
	return e, err == nil
}

func (r *resource[T]) Swap(ctx context.Context, e cluster.Entry[T]) (none cluster.Entry[T], _ error) {
	o := object{TypeMeta: metav1.TypeMeta{APIVersion: r.gvr.GroupVersion().String(), Kind: r.kind}}
	if o.Name = r.nameOf(e.Name); o.Name != e.Name {
		o.Annotations = map[string]string{nameAnnotation: e.Name}
	}
	if owned, ok := any(e.Value).(cluster.Tenanted); ok {
		o.Labels = map[string]string{tenantLabel: owned.TenantID()}
	}
	u := &unstructured.Unstructured{}
	err := r.encode(e.Value, &o)
	if err == nil {
		err = convert(o, u)
	}
	if err != nil {
		return none, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if e.Revision == 0 {
		u, err = r.api().Create(ctx, u, metav1.CreateOptions{})
	} else {
		u.SetResourceVersion(strconv.FormatUint(e.Revision, 10))
		u, err = r.api().Update(ctx, u, metav1.UpdateOptions{}, r.subresources...)
	}
	if err = r.explain(err); errors.Is(err, errkind.ErrNotFound) {
		return none, errkind.Mark(fmt.Errorf("the %s %s has been deleted", r.kind, o.Name), errkind.ErrConflict)
	} else if err != nil {
		return none, err
	}
	return r.entry(u)
}

func (r *resource[T]) Delete(ctx context.Context, name string, revision uint64) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	unchanged := &metav1.Preconditions{ResourceVersion: new(strconv.FormatUint(revision, 10))}
	return r.explain(r.api().Delete(ctx, r.nameOf(name), metav1.DeleteOptions{Preconditions: unchanged}))
}
