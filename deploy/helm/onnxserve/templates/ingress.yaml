{{- /* Two objects, since a controller is told to speak gRPC by an annotation on the whole. */}}
{{- range $port, $key := dict "http" "ingress" "grpc" "grpcIngress" }}
{{- $ingress := get $.Values $key }}
{{- if $ingress.enabled }}
{{- $isGrpc := eq $port "grpc" }}
{{- $name := include "onnxserve.name" $ }}
{{- $root := $isGrpc | ternary "/" ($.Values.rootPath | default "/") }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}{{ $isGrpc | ternary "-grpc" "" }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "onnxserve.labels" $ | nindent 4 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths | default (list (dict "path" $root)) }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service:
                name: {{ $name }}
                port: {name: {{ $port }}}
          {{- end }}
    {{- else }}
    {{- fail (printf "set %s.hosts, such as [{host: models.example.com}]" $key) }}
    {{- end }}
{{- end }}
{{- end }}
