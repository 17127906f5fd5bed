services:
  onnxserve:
    build: .
    image: onnxserve
    command: ["--demo"]
    ports:
      - "127.0.0.1:8001:8001"
      - "127.0.0.1:50051:50051"
    # Longer than --drain-timeout, so that requests in flight can finish.
    stop_grace_period: 35s
