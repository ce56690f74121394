# docker build -t foveal .                              on CPUs
# docker build -t foveal --build-arg DEVICE=cuda .      on NVIDIA GPUs
ARG DEVICE=cpu

FROM python:3.11-slim AS cpu
# PyPI's torch would bring some gigabytes of CUDA.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch torchvision

FROM python:3.11-slim AS cuda
# Triton compiles its launchers with a C compiler. CUDA itself comes with torch.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

FROM ${DEVICE}
# "[ray]" adds replicas.
ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /src/
COPY foveal /src/foveal
RUN pip install --no-cache-dir "/src${EXTRAS}" \
    && useradd --create-home --uid 1000 foveal \
    && install -d -o foveal /models

USER 1000
# Compiled kernels are kept with the models, so that only the first start waits for them.
ENV FOVEAL_HOST=0.0.0.0 FOVEAL_PORT=8000 \
    HF_HOME=/models NUMBA_CACHE_DIR=/models/numba TRITON_CACHE_DIR=/models/triton
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['FOVEAL_PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["foveal", "serve"]
