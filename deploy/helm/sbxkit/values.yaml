# See docs/kubernetes.md. One namespace holds one fleet.

image:
  # Built from deploy/Containerfile.
  repository: localhost/sbxkit
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# A Secret of the type docker-registry, for the image and for templates in a private
# registry. It need not exist, and a renewed password needs no restart.
pullSecret: sbxkit-pull

store:
  # Where drained sandboxes and tenants' templates go, such as s3://BUCKET/PREFIX.
  # With none, a drained sandbox waits on its node, and tenants cannot snapshot or build.
  ref: ""
  # A Secret of variables, such as AWS_ACCESS_KEY_ID and HTTPS_PROXY. It need not exist.
  credentialsSecret: sbxkit-store

# Public keys in PEM. With any, one of them must have signed each SandboxTemplate.
trustedKeys: ""
# The most that any sandbox or build may reach.
allow: []
# A guest's port is PORT-ID.DOMAIN.
domain: ""
privatePorts: false
# config.yaml, as in docs/hosts.md.
config: {}

# The chart makes the fleet's certificates and keys once, and keeps them. That takes a
# look into the cluster, so if your tool only renders charts, turn this off and make them.
generateSecrets: true

node:
  nodeSelector:
    sbxkit/node: "true"
  tolerations: []
  # The time that a node has to pause its sandboxes. Its pod gets 30 s more.
  drainSeconds: 600
  # How many nodes an upgrade drains at once.
  maxUnavailable: 1
  # Directories of the machine: the cache and paused sandboxes, and firecracker and jailer.
  home: /var/lib/sbxkit
  firecracker: /opt/firecracker
  # Set this if pods' addresses are IPv6.
  ipv6: false
  # Guests that are not jailed count as the pod's.
  resources:
    requests: {cpu: "2", memory: 4Gi}
  priorityClassName: ""
  serviceAccountAnnotations: {}
  extraArgs: []

gateway:
  replicas: 2
  # A Secret of the type tls. With none, the gateway serves plain HTTP, for an ingress to wrap.
  tlsSecret: ""
  # In place of store.credentialsSecret. A gateway needs only to read the SandboxTemplates' references.
  credentialsSecret: ""
  service:
    type: ClusterIP
    port: 3000
    annotations: {}
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  priorityClassName: ""
  serviceAccountAnnotations: {}
  extraArgs: []
