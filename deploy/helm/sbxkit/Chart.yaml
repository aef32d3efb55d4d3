apiVersion: v2
name: sbxkit
description: A fleet of microVM sandboxes behind E2B's API
type: application
version: 0.1.0
appVersion: latest
kubeVersion: ">=1.30.0-0"
