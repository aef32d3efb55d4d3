{{/* What the pods of nodes and gateways share. Each takes a dict of the chart's "root" and a "role". */}}

{{- define "sbxkit.selector" -}}
app.kubernetes.io/name: sbxkit
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "sbxkit.podMetadata" -}}
labels:
  {{- include "sbxkit.selector" . | nindent 2 }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9464"
  checksum/config: {{ list .root.Values.config .root.Values.trustedKeys | toJson | sha256sum | quote }}
{{- end }}

{{- define "sbxkit.pod" -}}
{{- $own := get .root.Values .role -}}
serviceAccountName: sbxkit-{{ .role }}
enableServiceLinks: false
imagePullSecrets:
  - name: {{ .root.Values.pullSecret | quote }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
priorityClassName: {{ $own.priorityClassName | quote }}
{{- end }}

{{- define "sbxkit.container" -}}
{{- $values := .root.Values -}}
name: {{ .role }}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
command: [tini, --, sbxgate]
env:
  - {name: DOCKER_CONFIG, value: /etc/sbxkit/docker}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
envFrom:
  - secretRef: {name: {{ (get $values .role).credentialsSecret | default $values.store.credentialsSecret | quote }}, optional: true}
resources: {{ toJson (get $values .role).resources }}
# Nothing answers until the API server has, once.
startupProbe:
  httpGet: {path: /healthz, port: status}
  periodSeconds: 2
  failureThreshold: 300
readinessProbe:
  httpGet: {path: /readyz, port: status}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: status}
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{- define "sbxkit.args" -}}
- --in-cluster
- --secrets=/etc/sbxkit/secrets
- --status-address=:9464
{{- range (get .root.Values .role).extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "sbxkit.mounts" -}}
- {name: home, mountPath: /var/lib/sbxkit}
- {name: config, mountPath: /var/lib/sbxkit/config.yaml, subPath: config.yaml, readOnly: true}
- {name: secrets, mountPath: /etc/sbxkit/secrets, readOnly: true}
- {name: logins, mountPath: /etc/sbxkit/docker, readOnly: true}
{{- end }}

{{- define "sbxkit.volumes" -}}
- name: config
  configMap: {name: sbxkit}
- name: secrets
  projected:
    defaultMode: 288 # 0440
    sources:
      - secret: {name: sbxkit-{{ .role }}-tls}
      {{- if eq .role "node" }}
      - secret: {name: sbxkit-sealing}
      {{- end }}
- name: logins
  secret:
    secretName: {{ .root.Values.pullSecret | quote }}
    optional: true
    items:
      - {key: .dockerconfigjson, path: config.json}
{{- end }}
