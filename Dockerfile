# Two images: `docker build .` for a CPU, and `docker build --target gpu .` for an NVIDIA GPU.

# FlashInfer and Triton compile kernels at the first start, so this image keeps nvcc and the Python headers.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS gpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source --mount=type=cache,target=/root/.cache \
    sh /source/docker/install.sh /opt/loramux '.[cuda,otel]'
RUN useradd --uid 10001 --create-home loramux && install -d -o loramux /data /cache /kernels
ENV PATH=/opt/loramux/bin:$PATH LORAMUX_DEVICE=cuda LORAMUX_HOST=0.0.0.0 LORAMUX_ADAPTER_ROOT=/adapters \
    XDG_DATA_HOME=/data XDG_CACHE_HOME=/cache \
    FLASHINFER_WORKSPACE_BASE=/kernels TRITON_CACHE_DIR=/kernels/triton TVM_FFI_CACHE_DIR=/kernels/tvm-ffi
USER 10001
WORKDIR /adapters
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=10m CMD ["loramux-probe"]
ENTRYPOINT ["loramux-entry"]

FROM python:3.12-slim AS cpu
RUN --mount=target=/source --mount=type=cache,target=/root/.cache \
    sh /source/docker/install.sh /opt/loramux '.[otel]' --torch-backend cpu
RUN useradd --uid 10001 --create-home loramux && install -d -o loramux /data /cache
ENV PATH=/opt/loramux/bin:$PATH LORAMUX_DEVICE=cpu LORAMUX_HOST=0.0.0.0 LORAMUX_ADAPTER_ROOT=/adapters \
    XDG_DATA_HOME=/data XDG_CACHE_HOME=/cache
USER 10001
WORKDIR /adapters
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=10m CMD ["loramux-probe"]
ENTRYPOINT ["loramux-entry"]
