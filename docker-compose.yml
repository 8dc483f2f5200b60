# cp docker/env.example .env                      and set the password in it
# docker compose run --rm api tokens create TEAM
# docker compose up --detach --scale worker=4
name: meshplan

x-meshplan: &meshplan
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # Longer than a drain.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    database:
      condition: service_healthy
  environment:
    MESHPLAN_DATABASE: postgresql://meshplan@database/meshplan
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it in .env, as docker/env.example shows}
    MESHPLAN_SOLVER_THREADS: ${SOLVER_THREADS:-4}
    MESHPLAN_SOLVER_MEMORY_BYTES: ${SOLVER_MEMORY_BYTES:-17179869184}

services:
  api:
    <<: *meshplan
    command: [serve, --workers, "0"]
    ports: ["${API_ADDRESS:-127.0.0.1:8000}:8000"]
    volumes: ["backups:/data"] # The working folder, where `backup FILE` writes.
    healthcheck:
      test: [CMD, healthcheck, api]

  worker:
    <<: *meshplan
    build:
      context: .
      args:
        EXTRAS: ${WORKER_EXTRAS:-server}
    command: [worker]
    healthcheck:
      test: [CMD, healthcheck, worker]

  database:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: meshplan
      POSTGRES_PASSWORD: *password
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, as the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, meshplan]
      interval: 2s
      retries: 30

volumes:
  backups:
  database:
