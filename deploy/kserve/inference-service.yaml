apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
  annotations:
    # Knative, the other mode, takes only one port. Later releases of KServe call this Standard.
    serving.kserve.io/deploymentMode: RawDeployment
spec:
  predictor:
    model:
      runtime: onnxserve
      modelFormat:
        name: onnx
      protocolVersion: v2
      # One model's folder: a single .onnx file, or numbered versions.
      storageUri: pvc://models/iris
      # The Service has the first as its port 80, and the second under its own number.
      ports:
        - {name: http, containerPort: 8080, protocol: TCP}
        - {name: grpc, containerPort: 9000, protocol: TCP}
