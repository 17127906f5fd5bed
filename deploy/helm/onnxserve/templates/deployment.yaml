{{- $models := .Values.models }}
{{- $secrets := .Values.secrets }}
{{- $scheme := empty $secrets.tls | ternary "HTTP" "HTTPS" }}
{{- $secretVolumes := dict "api-keys" $secrets.apiKeys "admin-tokens" $secrets.adminTokens "tls" $secrets.tls }}
{{- if not (or $models.demo $models.hub $models.buckets $models.volume) }}
{{- fail "nothing to serve: set models.volume, models.buckets, models.hub or models.demo" }}
{{- end }}
{{- range $key, $_ := include "onnxserve.selector" . | fromYaml }}
{{- if hasKey $.Values.podLabels $key }}
{{- fail (printf "podLabels cannot set %s, by which the pods are selected" $key) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "onnxserve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupTimeout 300 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "onnxserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "onnxserve.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8001" "prometheus.io/scheme" (lower $scheme) }}
        {{- mergeOverwrite $scrape .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: {{ .Values.automountServiceAccountToken }}
      {{- /* A Service named onnxserve-http would set ONNXSERVE_HTTP_PORT to a URL. */}}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainDelay .Values.drainTimeout 5 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := pick .Values "serviceAccountName" "priorityClassName" "runtimeClassName" "initContainers" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "onnxserve.selector" . | nindent 14 }}
      containers:
        - name: onnxserve
          image: {{ required "set image.name to an image that you have built and pushed" .Values.image.name | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- range concat $models.buckets $models.hub }}
            - {{ quote . }}
            {{- end }}
            {{- if $models.volume }}
            - --model-repository=/models
            {{- end }}
            {{- if $models.demo }}
            - --demo
            {{- end }}
            {{- if .Values.strictReadiness }}
            - --strict-readiness
            {{- end }}
            {{- with .Values.rootPath }}
            - {{ printf "--root-path=%s" . | quote }}
            {{- end }}
            {{- with .Values.forwardedAllowIps }}
            - {{ join "," . | printf "--forwarded-allow-ips=%s" | quote }}
            {{- end }}
            - --drain-delay={{ int .Values.drainDelay }}
            - --drain-timeout={{ int .Values.drainTimeout }}
            - --max-connection-age={{ int .Values.maxConnectionAge }}
            {{- if $secrets.apiKeys }}
            - --api-key-file=/secrets/api-keys/keys
            {{- end }}
            {{- if $secrets.adminTokens }}
            - --admin-token-file=/secrets/admin-tokens/tokens
            {{- end }}
            {{- if $secrets.tls }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or $secrets.hubToken .Values.extraEnv }}
          env:
            {{- with $secrets.hubToken }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          {{- if or $secrets.bucket .Values.extraEnvFrom }}
          envFrom:
            {{- with $secrets.bucket }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
            {{- with .Values.extraEnvFrom }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8001}
            - {name: grpc, containerPort: 50051}
          {{- /* Not readiness: a restart brings no model that is missing, and mends none that is bad. */}}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupTimeout) 2 }}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          {{- /* Patient, since the server replaces a stuck or dead worker itself, and probes wait meanwhile. */}}
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if $models.volume }}
            - name: models
              mountPath: /models
              readOnly: {{ $models.readOnly }}
              {{- with $models.subPath }}
              subPath: {{ quote . }}
              {{- end }}
            {{- end }}
            {{- range $name, $secret := $secretVolumes }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: scratch
          {{- .Values.scratch | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with $models.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- range $name, $secret := $secretVolumes }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
