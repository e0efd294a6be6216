# docker build -t segguard .                    CUDA; torch's wheels contain the CUDA libraries
# docker build -t segguard --target cpu .
# The Python version is that of .python-version, the latest that ONNX Runtime supports.
FROM python:3.14-slim-trixie AS base
# Debian drops superseded package versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/* \
    && python -m venv /opt/segguard \
    && useradd --create-home --uid 1000 segguard \
    && install -d -o segguard /workspace
ENV PATH=/opt/segguard/bin:$PATH PIP_NO_CACHE_DIR=1

FROM base AS build-cpu
RUN pip install torch==2.16.0 --index-url https://download.pytorch.org/whl/cpu
COPY . /src
RUN pip install --no-deps /src && python -m segguard.install onnx transformers

FROM base AS build-cuda
RUN pip install torch==2.16.0
COPY . /src
RUN pip install --no-deps /src && python -m segguard.install onnx-gpu transformers

FROM base AS runtime
USER 1000
WORKDIR /workspace
ENTRYPOINT ["segguard"]
CMD ["--help"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/segguard /opt/segguard

FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/segguard /opt/segguard
