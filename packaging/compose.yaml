# A gateway, and a PostgreSQL that stands in for the host of your store. After `make package`:
#
#   export STORE_PASSWORD=...
#   docker compose --file packaging/compose.yaml up --detach
#   docker compose --file packaging/compose.yaml exec gateway timecrypt gateway user add alice --owner
#   docker compose --file packaging/compose.yaml cp gateway:/var/lib/timecrypt/.local/share/timecrypt/gateway/tls/root.crt .
#
# Outside the container, the sslrootcert of the user's URL names that copy.
# The first start makes an identity. Move the recovery key that it names out of the volume.

services:
  store:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: ${STORE_PASSWORD:?choose a password of letters and digits}
    healthcheck:
      test: [CMD, pg_isready, --host, localhost, --username, postgres]
      interval: 2s
    volumes: [store:/var/lib/postgresql/data]
    restart: unless-stopped

  gateway:
    build:
      context: ../target/debian
      dockerfile: ../../packaging/Containerfile
    command:
      - sh
      - -c
      - >-
        { timecrypt whoami 2>/dev/null || timecrypt store init --keygen; } &&
        exec timecrypt gateway --service --listen '*' --name localhost --name gateway --metrics 0.0.0.0:9432
    environment:
      TIMECRYPT_STORE: postgresql://postgres:${STORE_PASSWORD}@store/postgres
    depends_on:
      store: {condition: service_healthy}
    healthcheck:
      test: [CMD, pg_isready, --host, localhost, --port, "7432"]
    ports: ["7432:7432", "127.0.0.1:9432:9432"]
    volumes: [gateway:/var/lib/timecrypt]
    # Sorts spill their plaintext here, and not to a disk.
    shm_size: 1gb
    ulimits: {core: 0}
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 1m
    restart: unless-stopped

volumes:
  store:
  gateway:
