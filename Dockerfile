ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

COPY pyproject.toml constraints.txt README.md /src/
COPY server /src/server
RUN python3 -m venv /opt/onnxserve \
    && /opt/onnxserve/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[hf]" \
    && rm -rf /src

ENV PATH=/opt/onnxserve/bin:$PATH \
    ONNXSERVE_ADDRESS=0.0.0.0 \
    ORT_DISABLE_TELEMETRY=1
USER 65532:65532
EXPOSE 8001 50051
ENTRYPOINT ["onnxserve"]
