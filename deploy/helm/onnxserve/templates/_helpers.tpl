{{- define "onnxserve.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "onnxserve.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "onnxserve.labels" -}}
{{ include "onnxserve.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "onnxserve.metadata" -}}
name: {{ include "onnxserve.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "onnxserve.labels" . | nindent 2 }}
{{- end }}
