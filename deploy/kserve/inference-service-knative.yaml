apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
  annotations:
    # Later releases of KServe call this Knative.
    serving.kserve.io/deploymentMode: Serverless
spec:
  predictor:
    model:
      runtime: onnxserve
      modelFormat:
        name: onnx
      protocolVersion: v2
      storageUri: pvc://models/iris
      # Knative routes one port, and speaks HTTP/2 to one of this name. For REST, leave it out.
      ports:
        - {name: h2c, containerPort: 9000, protocol: TCP}
