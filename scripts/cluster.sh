# shellcheck shell=bash
# Private PostgreSQL clusters on loopback. Each lives in one folder, which these functions take.

new_password() { openssl rand -hex 16; }

cluster_running() { as_server "$BIN/pg_ctl" status -D "$1/data" >/dev/null 2>&1; }

# The URL of the superuser, for the database $2.
cluster_url() { echo "postgresql://postgres:$(cat "$1/password")@127.0.0.1:$(cat "$1/port")/${2:-postgres}"; }

# Further arguments are lines for postgresql.conf.
cluster_create() {
  local folder=$1
  shift
  server_folder "$folder"
  new_password | as_server tee "$folder/password" >/dev/null
  logged "$folder/initdb.log" as_server "$BIN/initdb" -D "$folder/data" --username postgres \
    --auth scram-sha-256 --pwfile "$folder/password" --encoding UTF8 --locale C.UTF-8 --no-sync
  printf '%s\n' "listen_addresses = '127.0.0.1'" "unix_socket_directories = ''" "timezone = 'UTC'" \
    "shared_preload_libraries = 'timescaledb'" "shared_buffers = 512MB" "max_wal_size = 4GB" \
    "max_locks_per_transaction = 512" "max_worker_processes = 32" "$@" >>"$folder/data/postgresql.conf"
  if has_community_edition; then
    echo 'timescaledb.telemetry_level = off' >>"$folder/data/postgresql.conf"
  fi
}

# Keeps the port of the last start while it is free.
cluster_start() {
  local folder=$1 port attempt
  cluster_running "$folder" && return
  port=$(cat "$folder/port" 2>/dev/null || true)
  for attempt in 1 2 3 4 5; do
    if [ -z "$port" ] || [ "$attempt" -gt 1 ]; then port=$((20000 + RANDOM % 10000)); fi
    if as_server "$BIN/pg_ctl" start --wait --silent -D "$folder/data" -l "$folder/log" -o "-p $port" </dev/null; then
      echo "$port" >"$folder/port"
      return
    fi
    tail -n 8 "$folder/log" | grep -q 'could not bind' || break
  done
  tail -n 20 "$folder/log" >&2
  die "the cluster in $folder did not start"
}

cluster_stop() {
  if cluster_running "$1"; then as_server "$BIN/pg_ctl" stop --wait --silent --mode fast -D "$1/data"; fi
}

cluster_remove() {
  cluster_stop "$1"
  rm -rf "$1"
}
