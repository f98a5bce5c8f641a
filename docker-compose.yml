# export SHARDFORGE_REDIS_PASSWORD=$(openssl rand -hex 32) SHARDFORGE_SUBMIT_TOKENS=$(openssl rand -hex 32)
# docker compose up --build --scale worker=4
name: shardforge

x-redis-password: &redis-password ${SHARDFORGE_REDIS_PASSWORD:?make one with openssl rand -hex 32}

x-shardforge: &shardforge
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 20s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: &environment
    SHARDFORGE_REDIS_URL: redis://:${SHARDFORGE_REDIS_PASSWORD:?make one with openssl rand -hex 32}@redis:6379/0
  depends_on:
    redis:
      condition: service_healthy

services:
  api:
    <<: *shardforge
    command: [serve, --host=0.0.0.0, --workers=0]
    environment:
      <<: *environment
      SHARDFORGE_SUBMIT_TOKENS: ${SHARDFORGE_SUBMIT_TOKENS:?make one with openssl rand -hex 32}
      SHARDFORGE_READ_TOKENS: ${SHARDFORGE_READ_TOKENS:-}
    # Plain HTTP shows tokens to the network, so the port is on the host's loopback unless you say otherwise.
    ports: ["${SHARDFORGE_HOST:-127.0.0.1}:${SHARDFORGE_PORT:-8000}:8000"]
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
    # With `appendfsync everysec`, Redis may answer before it has written, and a crash then loses accepted jobs.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --save, "", --maxmemory-policy, noeviction,
              --requirepass, *redis-password]
    environment:
      REDISCLI_AUTH: *redis-password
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
