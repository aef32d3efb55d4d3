{{- $self := dict "root" . "role" "node" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sbxkit-node
  labels:
    {{- include "sbxkit.selector" $self | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "sbxkit.selector" $self | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.node.maxUnavailable }}
  template:
    metadata:
      {{- include "sbxkit.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "sbxkit.pod" $self | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.node.drainSeconds 30 }}
      containers:
        - {{- include "sbxkit.container" $self | nindent 10 }}
          args:
            - node
            - --name=$(NODE_NAME)
            - --listen=:7443
            - --advertise={{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.node.ipv6 }}:7443
            - --drain-timeout={{ int .Values.node.drainSeconds }}s
            {{- with .Values.store.ref }}
            - {{ printf "--store=%s" . | quote }}
            {{- end }}
            {{- range .Values.allow }}
            - {{ printf "--allow=%s" . | quote }}
            {{- end }}
            {{- with .Values.domain }}
            - {{ printf "--domain=%s" . | quote }}
            {{- end }}
            {{- if .Values.privatePorts }}
            - --private-ports
            {{- end }}
            {{- if .Values.trustedKeys }}
            - --key=/etc/sbxkit/trusted.pub
            {{- end }}
            {{- include "sbxkit.args" $self | nindent 12 }}
          securityContext:
            privileged: true # KVM, FUSE, and the jailer's namespaces and cgroups
          ports:
            - {name: fleet, containerPort: 7443}
            - {name: status, containerPort: 9464}
          volumeMounts:
            {{- include "sbxkit.mounts" $self | nindent 12 }}
            - {name: config, mountPath: /etc/sbxkit/trusted.pub, subPath: trusted.pub, readOnly: true}
            - {name: firecracker, mountPath: /opt/firecracker, readOnly: true}
      volumes:
        {{- include "sbxkit.volumes" $self | nindent 8 }}
        - name: home
          hostPath: {path: {{ .Values.node.home | quote }}, type: DirectoryOrCreate}
        - name: firecracker
          hostPath: {path: {{ .Values.node.firecracker | quote }}, type: Directory}
