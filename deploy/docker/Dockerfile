# From the repository's root:
#   docker build -f deploy/docker/Dockerfile -t featurectl:0.1.0 .
#   docker build -f deploy/docker/Dockerfile -t featurectl-control:0.1.0 --target control .

FROM python:3.11-slim-bookworm AS base
# Add `torch` to serve models.
ARG EXTRAS=postgres,schema-registry
RUN --mount=target=/source pip install --no-cache-dir "/source[${EXTRAS}]"
# The project's folder is mounted at features/, read-only. All that is written goes to .featurectl/ and /tmp.
RUN useradd --uid 10001 --home-dir /tmp --no-create-home featurectl \
    && mkdir -p /project/features /project/.featurectl \
    && chown featurectl /project/.featurectl \
    && ln -s features/featurectl.toml /project/featurectl.toml
ENV HOME=/tmp NUMBA_CACHE_DIR=/project/.featurectl/kernels PYTHONUNBUFFERED=1
WORKDIR /project
ENTRYPOINT ["featurectl"]

FROM base AS java
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jdk-headless \
    && rm -rf /var/lib/apt/lists/*

FROM java AS fetched
RUN apt-get update && apt-get install --yes --no-install-recommends maven
RUN --mount=target=/source XDG_CACHE_HOME=/opt/cache python /source/deploy/docker/fetch_flink.py

# For the commands that may start a Flink job: apply, rollback, materialize, ingest and erase.
FROM java AS control
COPY --from=fetched /opt/cache /opt/cache
ENV XDG_CACHE_HOME=/opt/cache
USER 10001

# The server and the workers.
FROM base AS server
USER 10001
EXPOSE 6566 6567 6569
CMD ["serve", "--host", "0.0.0.0"]
