{{- $keys := printf "%s-keys" .Release.Namespace }}
{{- range list "node" "gateway" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sbxkit-{{ . }}
  annotations: {{ toJson (get $.Values .).serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sbxkit-{{ . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sbxkit-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: sbxkit-{{ . }}, namespace: {{ quote $.Release.Namespace }}}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sbxkit-node
rules:
  - {apiGroups: [sbxkit.github.io], resources: [sandboxnodes], verbs: [get, list, create, update]}
  - {apiGroups: [sbxkit.github.io], resources: [nodeassignments], verbs: [list, watch]}
  - {apiGroups: [sbxkit.github.io], resources: [tenanttemplates], verbs: [get, list, watch, create, update, delete]}
  - {apiGroups: [sbxkit.github.io], resources: [movedsandboxes], verbs: [get, create, update, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sbxkit-gateway
rules:
  - {apiGroups: [sbxkit.github.io], resources: [sandboxnodes, sandboxtemplates], verbs: [list, watch]}
  - {apiGroups: [sbxkit.github.io], resources: [sandboxtemplates/status], verbs: [update]}
  - {apiGroups: [sbxkit.github.io], resources: [nodeassignments], verbs: [list, watch, create, update]}
  - {apiGroups: [sbxkit.github.io], resources: [tenanttemplates], verbs: [list, watch]}
  - {apiGroups: [sbxkit.github.io], resources: [movedsandboxes], verbs: [get, list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [sbxkit-controller], verbs: [get, update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
# A node watches its own Node, for labels and a cordon.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sbxkit-node-{{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sbxkit-node-{{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sbxkit-node-{{ .Release.Namespace }}}
subjects:
  - {kind: ServiceAccount, name: sbxkit-node, namespace: {{ quote .Release.Namespace }}}
---
# Whoever may watch some of a namespace's Secrets may read them all, so tenants' keys have their own.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $keys }}
  annotations:
    helm.sh/resource-policy: keep # a key that goes takes its sandboxes and templates with it
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sbxkit-keys
  namespace: {{ $keys }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sbxkit-keys
  namespace: {{ $keys }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sbxkit-keys}
subjects:
  - {kind: ServiceAccount, name: sbxkit-node, namespace: {{ quote .Release.Namespace }}}
  - {kind: ServiceAccount, name: sbxkit-gateway, namespace: {{ quote .Release.Namespace }}}
