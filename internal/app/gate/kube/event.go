package kube

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/sbxkit/sbxkit/internal/app/gate/cluster"
)

func (c connection) announce(ctx context.Context, event cluster.Event) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if event.UID == "" && event.Kind == cluster.KindMember { // `kubectl describe` goes by it
		if member, err := c.members().api().Get(ctx, event.Name, metav1.GetOptions{}); err == nil {
			event.UID = string(member.GetUID())
		}
	}
	kind, now := "Normal", time.Now().UTC().Format(time.RFC3339)
	if event.Warning {
		kind = "Warning"
	}
	events := resource[cluster.Event]{connection: c, gvr: core.WithResource("events")}
	_, err := events.api().Create(ctx, &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": core.String(), "kind": "Event",
		"metadata":       map[string]any{"generateName": "sbxgate-"},
		"involvedObject": map[string]any{"apiVersion": ours.String(), "kind": event.Kind, "namespace": c.namespace, "name": event.Name, "uid": event.UID},
		"source":         map[string]any{"component": "sbxgate"},
		"type":           kind, "reason": event.Reason, "message": fmt.Sprintf("%.1000s", event.Message),
		"firstTimestamp": now, "lastTimestamp": now, "count": int64(1),
	}}, metav1.CreateOptions{})
	return events.explain(err)
}
