# For GPUs and CPUs alike: torch's wheels bring CUDA, and the container runtime brings the driver.
#   docker build -f docker/Dockerfile -t vea-dist .
# BASE is any Debian or Ubuntu image whose python3 is 3.15 or later and has venv and headers.
ARG BASE=python:3.15-slim
FROM ${BASE}

# PID 1 ignores SIGTERM, so a pre-empted job would not stop without tini.
# Triton, which runs the attention kernels on a GPU, needs a C compiler, and `compile` a C++ one.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 vea \
    && python3 -m venv /opt/vea
ENV PATH=/opt/vea/bin:$PATH

# A separate layer, since torch is most of the image. TORCH_INDEX can select a smaller CPU-only build.
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY slurm /src/slurm
COPY vea_dist /src/vea_dist
RUN pip install --no-cache-dir '/src[s3,gcs]' && rm -r /src

USER vea
WORKDIR /home/vea
ENTRYPOINT ["tini", "--", "vea"]
CMD ["--help"]
