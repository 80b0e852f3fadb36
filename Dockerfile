# Never built: it was written without an Ascend host or CANN's images. docs/install.md has the commands.
# BASE is a CANN image for your chip, with Python 3.11 or later.
ARG BASE
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends make \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/ascend-zoo
COPY . .
RUN UV_NO_CACHE=1 make setup NPU=1
ENV PATH=/opt/ascend-zoo/.venv/bin:$PATH

# With torch-npu installed, even `import torch` needs CANN's environment.
ENTRYPOINT ["bash", "-c", "source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec \"$@\"", "bash"]
CMD ["ascend-zoo", "doctor"]
