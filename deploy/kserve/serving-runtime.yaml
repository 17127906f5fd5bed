apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: onnxserve
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  supportedModelFormats:
    # Not selected by itself, so that it takes no model away from another runtime.
    - name: onnx
      version: "1"
      autoSelect: false
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      # No image is published: build one, push it, and name it here.
      image: onnxserve
      args:
        - serve
        # KServe fills in the InferenceService's name, and puts its storageUri at this path.
        - "{{.Name}}=/mnt/models"
        - --strict-readiness
        # Each InferenceService declares those that it wants, since Knative allows only one.
        - --http-port=8080
        - --grpc-port=9000
        - --drain-delay=5
        # Both fit in a pod's default grace period of 30 seconds.
        - --drain-timeout=20
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
  volumes:
    - name: scratch
      emptyDir: {}
