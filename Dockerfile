# One image for the API and the workers. With EXTRAS=server,torch its workers also capture models.
FROM python:3.11-slim AS build
ARG EXTRAS=server
WORKDIR /source
COPY . .
RUN pip install --quiet --no-cache-dir --prefix /install --constraint constraints.txt ".[$EXTRAS]" \
 && install -m 755 docker/healthcheck.py /install/bin/healthcheck

FROM python:3.11-slim
COPY --from=build /install /usr/local
RUN useradd --uid 10001 --no-create-home meshplan \
 && install -d -m 700 -o meshplan /data /var/cache/meshplan
# numba would compile again on any CPU but the builder's, unless it compiles for a generic one.
ENV MESHPLAN_HOST=0.0.0.0 \
    MESHPLAN_DATA=/data \
    MESHPLAN_HEARTBEAT_FILE=/tmp/meshplan-heartbeat \
    NUMBA_CACHE_DIR=/var/cache/meshplan \
    NUMBA_CPU_NAME=generic
USER 10001
WORKDIR /data
RUN python -m meshplan.solver.precompile
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["healthcheck", "api"]
ENTRYPOINT ["meshplan"]
CMD ["serve"]
