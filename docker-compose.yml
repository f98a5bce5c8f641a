# docker compose up --build --scale worker=4
name: shardforge

x-shardforge: &shardforge
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 20s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    SHARDFORGE_REDIS_URL: redis://redis:6379/0
  depends_on:
    redis:
      condition: service_healthy

services:
  api:
    <<: *shardforge
    # The API has no authentication, so it is published on the host's loopback only.
    command: [serve, --host=0.0.0.0, --allow-unauthenticated, --workers=0]
    ports: ["127.0.0.1:${SHARDFORGE_PORT:-8000}:8000"]
    networks: [default, backend]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      timeout: 5s
      start_period: 20s

  worker:
    <<: *shardforge
    command: [worker]
    networks: [backend]
    deploy:
      replicas: 2
    healthcheck:
      test: [CMD, shardforge, worker, --check]
      interval: 30s
      timeout: 20s
      start_period: 60s

  redis:
    image: redis:7.2-bookworm
    command: [redis-server, --appendonly, "yes", --save, "", --maxmemory-policy, noeviction]
    restart: unless-stopped
    networks: [backend]
    volumes: ["redis-data:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      timeout: 3s
      start_period: 60s

networks:
  backend:
    internal: true

volumes:
  redis-data:
