{{- if .Values.generateSecrets }}
{{- $data := dict }}
{{- range list "node-tls" "gateway-tls" "sealing" }}
{{- $_ := set $data . (lookup "v1" "Secret" $.Release.Namespace (print "sbxkit-" .)).data }}
{{- end }}

{{- /* The authority's key is thrown away, so it signs these two and no other. */}}
{{- if not (and (get $data "node-tls") (get $data "gateway-tls")) }}
{{- $ca := genCAWithKey "sbxkit-fleet" 3650 (genPrivateKey "ecdsa") }}
{{- range list "node" "gateway" }}
{{- $cert := genSignedCertWithKey (print "sbxkit-" .) nil (list (print "sbxkit-" .)) 3650 $ca (genPrivateKey "ecdsa") }}
{{- $_ := set $data (print . "-tls") (dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key)) }}
{{- end }}
{{- end }}

{{- if not $data.sealing }}
{{- $_ := set $data "sealing" (dict "seal.key" (randAlphaNum 64 | b64enc) "sign.key" (genPrivateKey "ecdsa" | b64enc)) }}
{{- end }}

{{- range $name, $files := $data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: sbxkit-{{ $name }}
  {{- if eq $name "sealing" }}
  annotations:
    helm.sh/resource-policy: keep # without it, no sandbox in the store resumes
  {{- end }}
data: {{ toJson $files }}
{{- end }}
{{- end }}
