# One image for the API and the workers. It has the solver and no PyTorch.
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN pip install --quiet --no-cache-dir --prefix /install --constraint constraints.txt ".[server]" \
 && install -m 755 docker/healthcheck.py /install/bin/healthcheck

FROM python:3.11-slim
COPY --from=build /install /usr/local
RUN useradd --uid 10001 --no-create-home meshplan \
 && install -d -o meshplan /data /var/cache/meshplan
ENV MESHPLAN_HOST=0.0.0.0 \
    MESHPLAN_DATA=/data \
    MESHPLAN_HEARTBEAT_FILE=/tmp/meshplan-heartbeat \
    NUMBA_CACHE_DIR=/var/cache/meshplan
USER 10001
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["healthcheck", "api"]
ENTRYPOINT ["meshplan"]
CMD ["serve"]
