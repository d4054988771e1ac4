# docs/operating.md says what to put in .env and ./kubeconfig.
name: kueueui

x-kueueui: &kueueui
  build: .
  # Whoever this is must be able to read the kubeconfig.
  user: ${RUN_AS:-10001}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  restart: unless-stopped
  env_file:
    - path: .env
      required: false
  environment:
    DATABASE_URL: postgres://kueueui:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/kueueui
    REDIS_URL: redis://redis:6379/0
    KUBECONFIG: /etc/kueueui/kubeconfig
    KUEUEUI_DATA_DIR: /tmp/kueueui
    KUEUEUI_SECRET_KEY: ${KUEUEUI_SECRET_KEY:?set it in .env}
  volumes:
    - type: bind
      source: ${KUBECONFIG_FILE:-./kubeconfig}
      target: /etc/kueueui/kubeconfig
      read_only: true
      bind:
        create_host_path: false
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-check: &check
  interval: 30s
  timeout: 20s
  start_period: 60s

services:
  migrate:
    <<: *kueueui
    command: [django-admin, migrate, --settings, kueueui.settings]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  web:
    <<: *kueueui
    command: [kueueui, serve, --host, 0.0.0.0, --port, "8000"]
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]

  worker:
    <<: *kueueui
    command: [celery, --app, kueueui.drivers.celery, worker]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "celery --broker $$REDIS_URL inspect ping --timeout 10 --destination celery@$$(uname -n)"]

  beat:
    <<: *kueueui
    command: [celery, --app, kueueui.drivers.celery, beat, --pidfile, /tmp/beat.pid]
    healthcheck:
      <<: *check
      test: [CMD, test, -s, /tmp/beat.pid]

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: kueueui
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      <<: *check
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, kueueui]

  redis:
    image: redis:8-alpine
    restart: unless-stopped
    # It holds nothing that needs saving.
    command: [redis-server, --save, ""]
    healthcheck:
      <<: *check
      test: [CMD, redis-cli, -p, "6379", ping]

volumes:
  database:
