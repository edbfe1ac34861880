# docs/deployment.md explains this file. Secrets and settings go in .env, beside it.
name: hopmix

x-service: &service
  restart: unless-stopped # a worker that hangs exits, and counts on this
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: local } # rotated, unlike the default

x-hopmix: &hopmix
  <<: *service
  build: { context: ., dockerfile: docker/Dockerfile }
  user: "10001:10001"
  read_only: true
  init: true
  stop_grace_period: 75s # more than HOPMIX_DRAIN_SECONDS
  depends_on:
    redis: { condition: service_healthy }

# A setting with no value is taken from .env, or else keeps its default.
x-settings: &settings
  HOPMIX_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379
  HOPMIX_LOG_LEVEL:

x-checks: &checks { interval: 10s, timeout: 5s, retries: 3, start_period: 2m }

services:
  api: &api
    <<: *hopmix
    command: [hopmix, api]
    environment:
      <<: *settings
      HOPMIX_HOST: 0.0.0.0
      HOPMIX_PORT: "8000"
      HOPMIX_API_KEY: ${HOPMIX_API_KEY:?set it in .env}
      HOPMIX_DRAIN_SECONDS: "60"
      HOPMIX_CORS_ORIGINS:
      HOPMIX_DEADLINE_SECONDS:
      HOPMIX_KEEP_SECONDS:
      HOPMIX_MAX_ANSWER_PIXELS:
      HOPMIX_MAX_QUEUE:
      HOPMIX_MAX_REDIS_BYTES:
      HOPMIX_MAX_SPOOLED_BYTES:
      HOPMIX_MAX_UPLOAD_BYTES:
      HOPMIX_MAX_UPLOAD_PIXELS:
      HOPMIX_MAX_WORK:
      HOPMIX_MAX_WORKING_PIXELS:
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    volumes: [/tmp] # on disk, since uploads wait there
    healthcheck:
      <<: *checks
      test:
        - CMD
        - python
        - -c
        - |
          from http.client import HTTPConnection
          api = HTTPConnection("127.0.0.1:8000")
          api.request("GET", "/readyz")
          raise SystemExit(api.getresponse().status != 200)

  # Not a replica, since Compose does not reliably share out a range of ports.
  api-2:
    <<: *api
    profiles: [two-apis]
    ports: ["127.0.0.1:${API_2_PORT:-8001}:8000"]

  worker:
    <<: *hopmix
    command: [hopmix, worker]
    deploy:
      replicas: ${WORKERS:-2}
    environment:
      <<: *settings
      HOPMIX_DEVICE: cpu
      HOPMIX_MODELS: /my-models
      HOPMIX_PULSE_FILE: /tmp/pulse
      HOPMIX_THREADS: ${HOPMIX_THREADS:-1} # or each worker would take every core
      HOPMIX_BATCH_PIXELS:
      HOPMIX_CUDA_GRAPHS:
      HOPMIX_HOP_SECONDS:
      HOPMIX_PRECISION:
      HOPMIX_PRELOAD:
    volumes: [/tmp, "${MY_MODELS:-./my-models}:/my-models:ro"]
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, "find /tmp/pulse -newermt '15 seconds ago' | grep -q ."]

  redis:
    <<: *service
    image: redis:7.4.9-alpine
    user: redis
    read_only: true
    # The settings come on stdin, which keeps the password out of `ps`.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        bind 0.0.0.0
        port 6379
        requirepass "$$REDISCLI_AUTH"
        dir /data
        appendonly yes
        save ""
        maxmemory ${REDIS_MAXMEMORY:-1gb}
        maxmemory-policy noeviction
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes: ["redis:/data"]
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -qx PONG"]

  # Not read_only: Compose copies a secret from the environment into the container's own files.
  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.3
    user: nobody
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    secrets:
      - { source: api_key, mode: 0444 } # older versions of Compose default to 0400
    volumes: ["./docker/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, -Y, "off", "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:12.4.3
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
      GF_AUTH_ANONYMOUS_ENABLED: "false"
      GF_USERS_ALLOW_SIGN_UP: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/hopmix.json
      # Each of these would call an outside host.
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./docker/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./docker/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, -Y, "off", "http://127.0.0.1:3000/api/health"]

secrets:
  api_key: { environment: HOPMIX_API_KEY }

volumes:
  redis:
  prometheus:
  grafana:
