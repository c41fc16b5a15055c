# Three replicas behind nginx, with the journal on PostgreSQL. docs/scaling.md says how to run it.
name: shortlist

x-shortlist: &shortlist
  build:
    context: ..
    args: { EXTRAS: "postgres,s3" }
  environment:
    SHORTLIST_ADMIN_KEY: ${SHORTLIST_ADMIN_KEY:?set it to a long secret}
    SHORTLIST_READ_KEY:
    SHORTLIST_TOKEN_SECRET:
    SHORTLIST_ALLOW_ORIGINS:
    SHORTLIST_EVENTS_KEY:
    SHORTLIST_JOURNAL: postgresql://shortlist@postgres/shortlist
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long secret}
    SHORTLIST_RELEASES: ${SHORTLIST_RELEASES:-file:///data/releases}
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
    SHORTLIST_HOME: /home/shortlist  # Each container's own, for its copies of releases.
  volumes:
    - releases:/data
    - ./kubernetes/base/shortlist.toml:/home/shortlist/shortlist.toml:ro
  depends_on:
    postgres: { condition: service_healthy }

x-replica: &replica
  <<: *shortlist
  command: [serve, --host, 0.0.0.0, --workers, "${WORKERS:-2}"]
  restart: unless-stopped
  stop_grace_period: 15s

services:
  replica1: *replica
  replica2: *replica
  replica3: *replica

  cli:  # For `train`, `import` and `releases`.
    <<: *shortlist
    profiles: [cli]
    build:
      context: ..
      args: { EXTRAS: "postgres,s3,train" }

  nginx:
    image: nginx:1.28
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    restart: unless-stopped
    depends_on:  # It looks their addresses up once, so it restarts when they are made anew.
      replica1: { condition: service_healthy, restart: true }
      replica2: { condition: service_healthy, restart: true }
      replica3: { condition: service_healthy, restart: true }

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: shortlist
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long secret}
    volumes: ["journal:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, shortlist]
      interval: 2s
      retries: 30

volumes:
  journal:
  releases:
