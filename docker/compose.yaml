# walcache with its own Postgres, holding the demo tables, and its own Redis. Ports are published on loopback only.
name: walcache

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=20GB]
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?choose a password}
    volumes:
      - postgres:/var/lib/postgresql
      - ../sql/demo.sql:/docker-entrypoint-initdb.d/demo.sql:ro
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, since the server that loads the demo tables listens on a socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 30

  redis:
    image: redis:8
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  walcache:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      DATABASE_URL: postgres://postgres@postgres/app
      PGPASSWORD: *password
      REDIS_URL: redis://redis
      CACHE_PREFIX: dev
    ports: ["127.0.0.1:9736:9736"]
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]

volumes:
  postgres:
