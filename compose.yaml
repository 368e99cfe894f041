# `docker compose up` runs the demo. To serve a model of your own, set LORAMUX_MODEL in the environment or in .env,
# where any other LORAMUX_ variable can go too. For a GPU, add compose.gpu.yaml: see docs/deploy.md.
services:
  server:
    build:
      context: .
      target: cpu
    env_file:
      - path: .env
        required: false
    environment:
      LORAMUX_MODEL:
      LORAMUX_ADMIN_KEY:
      LORAMUX_API_KEY:
      HF_TOKEN:
      LORAMUX_PORT: ${LORAMUX_PORT:-8000}
      LORAMUX_REDIS_URL: ${LORAMUX_REDIS_URL:-redis://redis:6379}
    ports:
      - 127.0.0.1:${LORAMUX_PORT:-8000}:${LORAMUX_PORT:-8000}
    volumes:
      - ./adapters:/adapters:ro
      - store:/data
      - models:/cache
    init: true
    stop_grace_period: 30s # above --drain-timeout
    logging:
      driver: local # rotates, as each request adds a line
    restart: on-failure:3
    depends_on:
      - redis

  redis: # holds only which replica has which adapter, so it needs no volume
    image: redis:8-alpine
    command: ["redis-server", "--save", "", "--appendonly", "no"]
    user: redis
    restart: on-failure:3

volumes:
  store:
  models:
