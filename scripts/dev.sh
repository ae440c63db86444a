#!/usr/bin/env bash
# A private store on loopback, and an identity for it: up, down, env or clean.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=scripts/cluster.sh
. "$ROOT/scripts/cluster.sh"
find_postgres
STORE=$DEV/store
export TIMECRYPT_HOME=$DEV/home

store_url() { echo "postgresql://timecrypt:$(cat "$STORE/user-password")@127.0.0.1:$(cat "$STORE/port")/timecrypt"; }

up_store() {
  if [ ! -e "$STORE/user-password" ]; then
    cluster_remove "$STORE"
    cluster_create "$STORE"
    cluster_start "$STORE"
    "$BIN/psql" -Xq "$(cluster_url "$STORE")" -c 'CREATE DATABASE timecrypt'
    local admin password
    admin=$(cluster_url "$STORE" timecrypt)
    password=$(new_password)
    TIMECRYPT_STORE=$admin "$BIN/timecrypt" store init >&2
    TIMECRYPT_STORE=$admin "$BIN/timecrypt" store add-user timecrypt --password-stdin <<<"$password" >/dev/null
    echo "$password" >"$STORE/user-password"
  fi
  cluster_start "$STORE"
}

case ${1:-} in
  up)
    up_store
    [ -e "$TIMECRYPT_HOME/identity" ] || "$BIN/timecrypt" keygen >/dev/null
    say "The store is up. To use it: eval \"\$(make -s env)\""
    ;;
  down)
    cluster_stop "$STORE"
    ;;
  env)
    [ -e "$STORE/user-password" ] || die "run 'make up' first"
    # shellcheck disable=SC2016
    printf 'export PATH=%q:"$PATH"\n' "$BIN"
    printf 'export %s=%q\n' TIMECRYPT_HOME "$TIMECRYPT_HOME" TIMECRYPT_STORE "$(store_url)"
    ;;
  clean)
    cluster_stop "$STORE"
    rm -rf "$DEV"
    ;;
  *) die "usage: $0 up|down|env|clean" ;;
esac
