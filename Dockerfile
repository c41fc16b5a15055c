# Serves the releases in ./shortlist-data:
#
#   docker build -t shortlist .
#   export SHORTLIST_ADMIN_KEY=$(openssl rand -hex 32)
#   docker run -p 8080:8080 -e SHORTLIST_ADMIN_KEY \
#       --user "$(id -u):$(id -g)" -v "$PWD/shortlist-data:/data" shortlist
#
# The server listens beyond loopback here, so it refuses to start without SHORTLIST_ADMIN_KEY.
# Clients send that key as `Authorization: Bearer KEY`.
# For a GPU, build with `--build-arg DEVICE=gpu` and run with `--gpus all`.

ARG DEVICE=cpu

FROM python:3.11-slim AS build-cpu
# The plain image serves and imports. To train as well: --build-arg EXTRAS=train
ARG EXTRAS=""
WORKDIR /src
COPY . .
RUN python -m venv /opt/shortlist \
    && /opt/shortlist/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM build-cpu AS build-gpu
RUN /opt/shortlist/bin/pip install --no-cache-dir --upgrade pip \
    && /opt/shortlist/bin/pip uninstall --yes faiss-cpu onnxruntime \
    && /opt/shortlist/bin/pip install --no-cache-dir --constraint constraints.txt --requirement requirements-gpu.txt

FROM build-${DEVICE} AS build

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home shortlist \
    && install -d -o shortlist -g shortlist /data
COPY --from=build /opt/shortlist /opt/shortlist
# Caches go to /tmp. numba's is beside its source by default, where only root may write. The GPU
# driver's is in the home folder, which a user that `--user` names does not have.
ENV PATH=/opt/shortlist/bin:$PATH \
    SHORTLIST_HOME=/data \
    NUMBA_CACHE_DIR=/tmp/numba \
    CUDA_CACHE_PATH=/tmp/cuda
# By number, so that Kubernetes can tell that this is not root.
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
# http.client, because urllib would send the probe through any proxy set in the environment.
HEALTHCHECK --interval=10s --timeout=3s --start-period=60s CMD ["python", "-c", \
    "import http.client, sys; server = http.client.HTTPConnection('127.0.0.1', 8080); server.request('GET', '/readyz'); sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["shortlist"]
CMD ["serve", "--host", "0.0.0.0"]
