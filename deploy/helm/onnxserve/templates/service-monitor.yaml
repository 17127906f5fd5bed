{{- $monitor := .Values.serviceMonitor }}
{{- $secrets := .Values.secrets }}
{{- if $monitor.enabled }}
{{- if and $secrets.apiKeys (not $monitor.keySecret) }}
{{- fail "/metrics needs a key: set serviceMonitor.keySecret to the {name, key} of a Secret's entry that holds one of secrets.apiKeys" }}
{{- end }}
{{- if and $secrets.tls (not $monitor.tlsConfig) }}
{{- fail "Prometheus calls a pod by its address: set serviceMonitor.tlsConfig, with the serverName of secrets.tls" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "onnxserve.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- mergeOverwrite (include "onnxserve.labels" . | fromYaml) $monitor.labels | toYaml | nindent 4 }}
spec:
  {{- /* So the job is `onnxserve`, which the shipped alerts expect. */}}
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "onnxserve.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      scheme: {{ empty $secrets.tls | ternary "http" "https" }}
      {{- with $monitor.keySecret }}
      authorization:
        credentials:
          {{- toYaml . | nindent 10 }}
      {{- end }}
      {{- range $key, $value := pick $monitor "interval" "scrapeTimeout" "tlsConfig" "relabelings" "metricRelabelings" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
