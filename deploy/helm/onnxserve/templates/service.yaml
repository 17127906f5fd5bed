{{- $hasTls := not (empty .Values.secrets.tls) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "onnxserve.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "onnxserve.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.httpPort }}
      targetPort: http
      appProtocol: {{ ternary "https" "http" $hasTls }}
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ ternary "https" "kubernetes.io/h2c" $hasTls }}
