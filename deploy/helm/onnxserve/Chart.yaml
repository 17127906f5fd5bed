apiVersion: v2
name: onnxserve
description: An inference server for ONNX models, over REST and gRPC
type: application
version: 0.2.0
kubeVersion: ">=1.27.0-0"
