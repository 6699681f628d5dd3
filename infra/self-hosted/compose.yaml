# PostgreSQL and one server, on 127.0.0.1:8787. docs/self-hosting.md has the steps.
name: a2a-gateway

x-gateway: &gateway
  build: ../..
  # One image for both services, built here and never pulled.
  image: a2a-gateway
  pull_policy: never
  # A2A_GATEWAY_SECRET_KEY, and the variables that gateway.json5 names.
  env_file: .env
  environment:
    A2A_GATEWAY_DATABASE: postgres://a2a@database/a2a
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}

services:
  database:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: a2a
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      # Over TCP, since the image's first start answers on its socket before it is ready.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=a2a]
      interval: 2s
      retries: 30

  # It runs only when asked, since it prints tokens: docker compose run --rm apply
  apply:
    <<: *gateway
    profiles: [apply]
    command: [apply, /gateway.json5]
    volumes:
      - { type: bind, source: ./gateway.json5, target: /gateway.json5, read_only: true }
    depends_on:
      database: { condition: service_healthy }

  gateway:
    <<: *gateway
    restart: unless-stopped
    command: [serve, --listen, "0.0.0.0:8787", --allow-http]
    ports:
      - 127.0.0.1:8787:8787
    # Longer than an agent's timeoutMs, so that a stop fails no task.
    stop_grace_period: 6m
    depends_on:
      database: { condition: service_healthy }

volumes:
  data:
