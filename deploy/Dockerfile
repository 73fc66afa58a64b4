# Build from the repository's root:
#   docker build -f deploy/Dockerfile --target cuda -t paceline:0.1.0 .
#   docker build -f deploy/Dockerfile --target cpu -t paceline:0.1.0-cpu .

FROM python:3.11-slim-bookworm AS base
# Triton compiles its launchers at run time, so the compiler stays. KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home paceline \
    && install --directory --owner paceline /models
ENV HF_HOME=/models PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/constraints.txt RAY_USAGE_STATS_ENABLED=0
COPY constraints.txt /opt/
WORKDIR /home/paceline
EXPOSE 8000
HEALTHCHECK --start-period=10m --timeout=3s CMD wget --quiet --output-document=- http://127.0.0.1:8000/health
CMD ["paceline", "serve", "--host", "0.0.0.0"]

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps torch --index-url "$TORCH_INDEX"
RUN --mount=target=/source,rw pip install /source && python -c "import paceline_kernels.cpu._core"
USER 1000

# PyPI's torch wheel includes the CUDA libraries, and the host provides the driver.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install torch
RUN --mount=target=/source,rw pip install /source && python -c "import paceline_kernels.cpu._core"
USER 1000
