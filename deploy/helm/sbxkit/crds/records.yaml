# Only sbxgate writes these. Their fields are left open, so that two releases can run side by side.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxnodes.sbxkit.github.io
spec:
  group: sbxkit.github.io
  scope: Namespaced
  names: {kind: SandboxNode, plural: sandboxnodes, shortNames: [sbxn], categories: [sbxkit]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Address, type: string, jsonPath: .spec.address}
        - {name: Draining, type: boolean, jsonPath: .spec.draining}
        - {name: Drained, type: boolean, jsonPath: .spec.drained}
        - {name: Running, type: integer, jsonPath: .spec.room.running}
        - {name: Free-Bytes, type: integer, jsonPath: .spec.room.memory}
        - {name: VMM, type: string, jsonPath: '.spec.profile.vmms[0].name'}
        - {name: Renewed, type: date, jsonPath: .spec.renewed}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: What a node publishes of itself.
          type: object
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeassignments.sbxkit.github.io
spec:
  group: sbxkit.github.io
  scope: Namespaced
  names: {kind: NodeAssignment, plural: nodeassignments}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: The version of each template that one node is to serve.
          type: object
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tenanttemplates.sbxkit.github.io
spec:
  group: sbxkit.github.io
  scope: Namespaced
  names: {kind: TenantTemplate, plural: tenanttemplates}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .spec.tenant}
        - {name: Names, type: string, jsonPath: .spec.names}
        - {name: Bytes, type: integer, jsonPath: .spec.size}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A template that a tenant built, or a snapshot.
          type: object
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: movedsandboxes.sbxkit.github.io
spec:
  group: sbxkit.github.io
  scope: Namespaced
  names: {kind: MovedSandbox, plural: movedsandboxes}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .spec.tenant}
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A sandbox that has left its first node. With no node, it lies in the store.
          type: object
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
