// Package e2e tests the real tools with real guests. The same suite runs on QEMU,
// and on Firecracker inside scripts/lab.
package e2e
