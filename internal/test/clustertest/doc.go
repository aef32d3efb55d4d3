// Package clustertest gives tests a cluster: a fake one in memory, or a real API
// server with the chart installed. It imports no Kubernetes.
package clustertest
