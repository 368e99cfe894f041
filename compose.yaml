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

  prometheus: # docker compose --profile monitoring up: see docs/monitoring.md
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    entrypoint: ["sh", "/monitoring/start.sh"]
    command: ["--storage.tsdb.path=/prometheus"]
    user: "10001:65534" # the server's user, to read the key that it made, and the group that can write /prometheus
    environment:
      TARGET: server:${LORAMUX_PORT:-8000}
      KEY: ${PROMETHEUS_KEY:-${LORAMUX_ADMIN_KEY:-}}
    volumes:
      - ./deploy/monitoring:/monitoring:ro
      - store:/data:ro
      - metrics:/prometheus
    restart: on-failure:3
    depends_on:
      - server # whose image gives the new volume `store` its owner

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    entrypoint: ["sh", "/start.sh", "/run.sh"] # the last is the image's own
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/loramux.json
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/monitoring/grafana/start.sh:/start.sh:ro
      - ./deploy/monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
    restart: on-failure:3
    depends_on:
      - prometheus

volumes:
  store:
  models:
  metrics:
