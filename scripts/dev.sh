#!/usr/bin/env bash
# A private store and gateway on loopback, and an identity for them: up, second-store, down, env or clean.
# With SHARDS, a new store is a stock one, and "up" gives it so many shards.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=scripts/cluster.sh
. "$ROOT/scripts/cluster.sh"
find_postgres
SHARDS=${SHARDS:-0}
[[ $SHARDS =~ ^(0|[1-9]|1[0-2])$ ]] || die "SHARDS must be a number up to 12"
STORE=$DEV/store
SECOND=$DEV/second-store
GATEWAY=$DEV/gateway
export TIMECRYPT_HOME=$DEV/home

store_url() { echo "postgresql://dev:$(cat "$1/user-password")@127.0.0.1:$(cat "$1/port")/timecrypt"; }

# The gateway's server reads the identity, so it runs as the user that owns it.
gateway() { as_server "$BIN/timecrypt" gateway --folder "$GATEWAY" "$@"; }

# Further arguments are for `timecrypt store init`.
up_store() {
  if [ ! -e "$1/user-password" ]; then
    cluster_remove "$1"
    cluster_create "$1"
    cluster_start "$1"
    "$BIN/psql" -Xq "$(cluster_url "$1")" -c 'CREATE DATABASE timecrypt'
    local admin password
    admin=$(cluster_url "$1" timecrypt)
    password=$(new_password)
    TIMECRYPT_STORE=$admin "$BIN/timecrypt" store init "${@:2}" >&2
    TIMECRYPT_STORE=$admin "$BIN/timecrypt" store add-user dev --password-stdin <<<"$password" >/dev/null
    echo "$password" >"$1/user-password"
  fi
  cluster_start "$1"
}

# Starts the shards that there are, and adds more until there are $SHARDS.
up_shards() {
  local number shard
  for ((number = 1; number <= SHARDS; number++)); do
    shard=$DEV/shard-$number
    [ -e "$shard" ] || cluster_create "$shard" "shared_preload_libraries = ''" "shared_buffers = 128MB"
  done
  for shard in "$DEV"/shard-*; do
    if [ -e "$shard" ]; then cluster_start "$shard"; fi
  done
  # Adding a known one tells the store its port, which may have changed.
  for shard in "$DEV"/shard-*; do
    [ -e "$shard" ] || return 0
    TIMECRYPT_STORE=$(cluster_url "$STORE" timecrypt) "$BIN/timecrypt" store add-shard --replace "$(cluster_url "$shard")"
  done
  # Tables leave the coordinator in their own role, and their slots then move in the store's.
  TIMECRYPT_STORE=$(store_url "$STORE") "$BIN/timecrypt" store rebalance
  TIMECRYPT_STORE=$(cluster_url "$STORE" timecrypt) "$BIN/timecrypt" store rebalance
}

up_identity() {
  [ -e "$TIMECRYPT_HOME/identity" ] && return
  server_folder "$TIMECRYPT_HOME"
  as_server "$BIN/timecrypt" keygen >/dev/null
}

up_gateway() {
  server_folder "$GATEWAY"
  TIMECRYPT_STORE=$(store_url "$STORE") gateway --detach --port 0 >/dev/null
}

down() {
  if cluster_running "$GATEWAY"; then gateway --stop; fi
  local folder
  for folder in "$STORE" "$SECOND" "$DEV"/shard-*; do cluster_stop "$folder"; done
}

case ${1:-} in
  up)
    if [ "$SHARDS" -gt 0 ]; then up_store "$STORE" --stock; else up_store "$STORE"; fi
    up_shards
    up_identity
    up_gateway
    say "The store and the gateway are up. To use them: eval \"\$(make -s env)\""
    ;;
  second-store)
    up_store "$SECOND"
    say "The second store is up. To use it: eval \"\$(make -s env)\""
    ;;
  down)
    down
    ;;
  env)
    [ -e "$GATEWAY/version" ] || die "run 'make up' first"
    # shellcheck disable=SC2016
    printf 'export PATH=%q:"$PATH"\n' "$BIN"
    printf 'export %s=%q\n' TIMECRYPT_HOME "$TIMECRYPT_HOME" TIMECRYPT_STORE "$(store_url "$STORE")" \
      TIMECRYPT_STORE_ADMIN "$(cluster_url "$STORE" timecrypt)" \
      TIMECRYPT_GATEWAY "$(gateway --url)" TIMECRYPT_GATEWAY_READER "$(gateway --url reader)" \
      TIMECRYPT_GATEWAY_ADMIN "$(gateway --url postgres)"
    if [ -e "$SECOND/user-password" ]; then printf 'export TIMECRYPT_SECOND_STORE=%q\n' "$(store_url "$SECOND")"; fi
    ;;
  clean)
    down
    rm -rf "$DEV"
    ;;
  *) die "usage: $0 up|second-store|down|env|clean" ;;
esac
