# One image for GPUs and CPUs: torch's wheels bring their own CUDA and NCCL, and the container
# toolkit brings the driver. Build from the repository's root:
#
#   docker build -f docker/Dockerfile -t muon-dist .
#
# For another build of torch, such as the much smaller CPU one, pass its wheel index as TORCH_INDEX.
FROM python:3.11-slim-bookworm

# Triton and torch.compile build small C and C++ modules at run time. Debian drops superseded
# versions from its archive, so a pin here would break the build at the next security update.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 muon \
    && install -d -o muon -g muon /workspace

WORKDIR /opt/muon-dist
ARG TORCH_INDEX=""
ARG EXTRAS=train,deepspeed,hf

# torch has a layer of its own, which a change to the source leaves cached.
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt \
    ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY . ./
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

ENV PATH=/opt/muon-dist/launch:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /workspace
CMD ["torchrun.sh"]
