apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxtemplates.sbxkit.github.io
spec:
  group: sbxkit.github.io
  scope: Namespaced
  names: {kind: SandboxTemplate, plural: sandboxtemplates, shortNames: [sbxt], categories: [sbxkit]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ref, type: string, jsonPath: .spec.ref}
        - {name: Pool, type: integer, jsonPath: .spec.pool}
        - {name: Nodes, type: integer, jsonPath: .status.selected}
        - {name: Ready, type: integer, jsonPath: .status.ready}
        - {name: Updated, type: integer, jsonPath: .status.updated}
        - {name: State, type: string, jsonPath: '.status.conditions[?(@.type=="Updated")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Digest, type: string, jsonPath: .status.digest, priority: 1}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Updated")].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: A template that every tenant can start, under this resource's name.
          type: object
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 128}
            spec:
              type: object
              required: [ref]
              properties:
                ref:
                  description: HOST/REPO:TAG, s3://BUCKET/PREFIX/NAME:TAG or file:///DIR/NAME:TAG. A tag is followed, and @sha256:DIGEST is fixed.
                  type: string
                  maxLength: 1024
                  x-kubernetes-validations:
                    - rule: self.matches(r'^\s*((?i:(s3|https?|oci|docker)://)?[A-Za-z0-9\[][^\s/@]*[^\s/@:]|(?i:file)://)(/[^/@]+)*/[a-z0-9][a-z0-9._-]*(:\w[\w.-]*)?(@(?i:sha256:[0-9a-f]{64}))?\s*$')
                      message: write HOST/REPO:TAG, s3://BUCKET/PREFIX/NAME:TAG or file:///DIR/NAME:TAG, with the name in lower case, and any digest whole
                pool:
                  description: How many restored sandboxes wait on each node.
                  type: integer
                  minimum: 0
                  maximum: 1024
                  default: 0
                warm:
                  description: How much of the template each node reads into its page cache.
                  type: string
                  enum: [none, hot, all]
                  default: hot
                nodeSelector:
                  description: Labels that a Node must have. With none, every node of the fleet is selected.
                  type: object
                  maxProperties: 64
                  additionalProperties: {type: string, maxLength: 63}
                pollSeconds:
                  description: How often the store is asked whether the tag has moved.
                  type: integer
                  minimum: 1
                  maximum: 86400
                  default: 60
                rollout:
                  description: How many nodes try a new version at once, after it has restored on one.
                  type: object
                  default: {}
                  properties:
                    percent: {description: Of the selected nodes. It is at least one of them., type: integer, minimum: 1, maximum: 100, default: 10}
                    maxNodes: {description: A ceiling on that., type: integer, minimum: 1, maximum: 100000, default: 100}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                target: {description: The version that ref names., type: string}
                digest: {description: The target's digest., type: string}
                stable: {description: The last version whose rollout ended. A node that joins starts with it., type: string}
                haltedOn: {description: The node on which the target did not restore., type: string}
                selected: {description: Nodes that the selector matches., type: integer}
                ready: {description: Nodes that take claims for some version., type: integer}
                updated: {description: Nodes that take claims for the target., type: integer}
                versions:
                  description: The ready nodes, by digest.
                  type: array
                  items:
                    type: object
                    properties:
                      digest: {type: string}
                      nodes: {type: integer}
                problems:
                  description: The nodes that do not serve the target, by reason.
                  type: array
                  items:
                    type: object
                    properties:
                      reason: {type: string}
                      nodes: {type: integer}
                      examples: {type: array, items: {type: string}}
                      message: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
