# The last stage, and so the default, is for the CPU. `--target cuda` is for NVIDIA GPUs.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
# Default scikit-learn TF-IDF exports ask for this locale. Only its compiled form is kept.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends binutils locales >/dev/null \
    && localedef --no-archive -i en_US -f UTF-8 en_US.UTF-8
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY server /src/server
RUN python3 -m venv /opt/onnxserve \
    && /opt/onnxserve/bin/pip install --quiet --no-cache-dir -c /src/constraints.txt \
        "/src[cloud,hf,image,text,tracing]"

FROM build AS build-cuda
# The two wheels unpack into one folder. The extras bring NVIDIA's libraries, but not the driver.
RUN /opt/onnxserve/bin/pip uninstall --quiet --yes onnxruntime \
    && /opt/onnxserve/bin/pip install --quiet --no-cache-dir -c /src/constraints.txt \
        "onnxruntime-gpu[cuda,cudnn]==$(sed -n 's/^onnxruntime==//p' /src/constraints.txt)"

FROM build AS build-cpu
# The Python binding holds its own copy of libonnxruntime, and two wheels are mostly debug symbols.
RUN /opt/onnxserve/bin/pip uninstall --quiet --yes pip setuptools \
    && cd /opt/onnxserve/lib/python3*/site-packages \
    && rm -rf onnx/backend/test onnxruntime/transformers onnxruntime/capi/libonnxruntime.so.* \
    && find . \( -name 'csimdjson*.so' -o -path './uvloop/*.so' \) -exec strip --strip-unneeded {} + \
    && find numpy -type d -name tests -prune -exec rm -rf {} +

FROM ${BASE_IMAGE} AS runtime
COPY --from=build /usr/lib/locale/en_US.utf8 /usr/lib/locale/en_US.utf8
# Everything that is written goes under /tmp, so the root may be read-only and the user anyone.
ENV PATH=/opt/onnxserve/bin:$PATH \
    HOME=/tmp \
    LANG=en_US.UTF-8 \
    ONNXSERVE_ADDRESS=0.0.0.0 \
    ONNXSERVE_CONTAINER=true \
    ORT_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_TELEMETRY=1
# SageMaker's manual expects root: `--build-arg RUN_AS=0:0`.
ARG RUN_AS=10001:10001
USER ${RUN_AS}
EXPOSE 8001 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-P", "-m", "onnxserve.cli.healthcheck"]
ENTRYPOINT ["onnxserve"]
CMD []

FROM runtime AS cuda
COPY --from=build-cuda /opt/onnxserve /opt/onnxserve
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    ONNXSERVE_EXECUTION_PROVIDERS=cuda,cpu \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=build-cpu /opt/onnxserve /opt/onnxserve
