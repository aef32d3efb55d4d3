{{- $self := dict "root" . "role" "gateway" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sbxkit-gateway
  labels:
    {{- include "sbxkit.selector" $self | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels:
      {{- include "sbxkit.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- include "sbxkit.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "sbxkit.pod" $self | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "sbxkit.selector" $self | nindent 14 }}
      containers:
        - {{- include "sbxkit.container" $self | nindent 10 }}
          args:
            - serve
            - --listen=:3000
            - --audit-log=-
            {{- if .Values.gateway.tlsSecret }}
            - --tls-cert=/etc/sbxkit/public/tls.crt
            - --tls-key=/etc/sbxkit/public/tls.key
            {{- else }}
            - --insecure-http
            {{- end }}
            {{- include "sbxkit.args" $self | nindent 12 }}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # until the Service sends it no more
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: api, containerPort: 3000}
            - {name: status, containerPort: 9464}
          volumeMounts:
            {{- include "sbxkit.mounts" $self | nindent 12 }}
            {{- if .Values.gateway.tlsSecret }}
            - {name: public, mountPath: /etc/sbxkit/public, readOnly: true}
            {{- end }}
      volumes:
        {{- include "sbxkit.volumes" $self | nindent 8 }}
        - name: home
          emptyDir: {}
        {{- with .Values.gateway.tlsSecret }}
        - name: public
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: sbxkit-gateway
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "sbxkit.selector" $self | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.gateway.service.port }}, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sbxkit-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "sbxkit.selector" $self | nindent 6 }}
