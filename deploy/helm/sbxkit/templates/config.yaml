apiVersion: v1
kind: ConfigMap
metadata:
  name: sbxkit
data:
  config.yaml: {{ toYaml .Values.config | quote }}
  trusted.pub: {{ .Values.trustedKeys | quote }}
