apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
spec:
  predictor:
    model:
      runtime: onnxserve
      modelFormat:
        name: onnx
      protocolVersion: v2
      # One model's folder: a single .onnx file, or numbered versions.
      storageUri: pvc://models/iris
