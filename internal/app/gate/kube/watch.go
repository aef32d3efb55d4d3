package kube

import (
	"context"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
)

func (r *resource[T]) Watch(ctx context.Context, only string, sink cluster.Sink[T]) {
	narrow := func(options metav1.ListOptions) metav1.ListOptions {
		if options.LabelSelector = r.selector; only != "" {
			options.FieldSelector = fields.OneTermEqualSelector("metadata.name", r.nameOf(only)).String()
		}
		return options
	}
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			// "0" takes a list of any age, and a key that seems missing ends its tenant's sandboxes.
			if options.ResourceVersion == "0" {
				options.ResourceVersion = ""
			}
			list, err := r.api().List(ctx, narrow(options))
			return list, r.explain(err)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return r.api().Watch(ctx, narrow(options))
		},
	}
	log := logr.FromSlogHandler(r.log.Handler())
	cache.NewReflectorWithOptions(source, &unstructured.Unstructured{}, store[T]{r, sink}, cache.ReflectorOptions{
		Name: r.gvr.Resource, TypeDescription: r.kind, Logger: &log,
		// The default waits for up to a minute, during which a revoked key would still work.
		Backoff: &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 4, Cap: 4 * time.Second},
	}).RunWithContext(logr.NewContext(ctx, log))
}

// store is a cache.ReflectorStore that keeps nothing, since the sink does.
type store[T any] struct {
	resource *resource[T]
	sink     cluster.Sink[T]
}

func (s store[T]) Add(obj any) error { return s.Update(obj) }

func (s store[T]) Update(obj any) error {
	if e, ok := s.resource.sound(obj.(*unstructured.Unstructured)); ok {
		s.sink.Put(e)
	}
	return nil
}

func (s store[T]) Delete(obj any) error {
	e, _ := s.resource.sound(obj.(*unstructured.Unstructured))
	s.sink.Remove(e.Name, e.Revision)
	return nil
}

func (s store[T]) Replace(objects []any, resourceVersion string) error {
	all := make([]cluster.Entry[T], 0, len(objects))
	for _, obj := range objects {
		if e, ok := s.resource.sound(obj.(*unstructured.Unstructured)); ok {
			all = append(all, e)
		}
	}
	s.sink.Replace(all, revisionOf(resourceVersion))
	return nil
}

func (store[T]) Resync() error { return nil }
