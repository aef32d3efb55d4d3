# The node daemon on every node labelled sbxkit/node=true. See docs/daemon.md.
apiVersion: v1
kind: Namespace
metadata:
  name: sbxkit
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# The daemon reads this again at every refresh: an edit needs no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sbxkit-wanted
  namespace: sbxkit
data:
  wanted.yaml: |
    templates:
      - ref: registry.example.com/sandboxes/chromium:stable
        pool: 4
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sbxkit
  namespace: sbxkit
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sbxkit
  # Sandboxes live in the pod and end with it, so replace pods as you drain nodes.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sbxkit
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      nodeSelector:
        sbxkit/node: "true"
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: daemon
          image: registry.example.com/sbxkit:0.1.0 # built from deploy/Containerfile
          env:
            - {name: DOCKER_CONFIG, value: /etc/sbxkit-docker}
          envFrom:
            - secretRef:
                name: sbxkit-store # S3 credentials and proxy settings
                optional: true
          securityContext:
            privileged: true # KVM, FUSE, and the jailer's namespaces and cgroups
          ports:
            - name: status
              containerPort: 9464
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi} # for the guests too
          volumeMounts:
            - {name: home, mountPath: /var/lib/sbxkit}
            - {name: wanted, mountPath: /etc/sbxkit, readOnly: true}
            - {name: logins, mountPath: /etc/sbxkit-docker, readOnly: true}
            - {name: firecracker, mountPath: /opt/firecracker, readOnly: true}
      volumes:
        # The cache outlives the pod. A scheduler on the node mounts this too, for
        # the API's socket, cache/daemon.sock.
        - name: home
          hostPath: {path: /var/lib/sbxkit, type: DirectoryOrCreate}
        - name: wanted
          configMap: {name: sbxkit-wanted}
        # For a private registry: kubectl -n sbxkit create secret docker-registry sbxkit-pull ...
        # A renewed password needs no restart. See docs/stores.md for ECR's, which lasts 12 hours.
        - name: logins
          secret:
            secretName: sbxkit-pull
            optional: true
            items:
              - {key: .dockerconfigjson, path: config.json}
        - name: firecracker
          hostPath: {path: /opt/firecracker, type: Directory}
