# shellcheck shell=bash
# What the tests of the packages share. They run as root, in a Debian that is thrown away.

set -euo pipefail
cd /

fail() { echo "FAILED: $*" >&2; exit 1; }
step() { echo "  $((SECONDS)) s: $*"; }
same() { [ "$2" = "$3" ] || fail "$1: expected \"$3\", got \"$2\""; }
as() { runuser -u "$1" -- "${@:2}"; }

# Waits for a command to succeed.
eventually() {
  local until=$((SECONDS + 90))
  until "$@" >/tmp/last 2>&1; do
    [ $SECONDS -lt $until ] || fail "this never held: $*: $(cat /tmp/last)"
    sleep 0.3
  done
}

# The command after $1 must fail, and say $1.
refused() {
  local said
  if said=$("${@:2}" 2>&1); then fail "this was not refused: ${*:2}"; fi
  [[ $said = *"$1"* ]] || fail "expected \"$1\", got \"$said\""
}

install_packages() {
  DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@" >/tmp/apt.log 2>&1 || fail "$(tail /tmp/apt.log)"
}

# Starts a PostgreSQL on the port $1 whose database "metrics" alice owns. Further arguments are for pg_createcluster.
start_store() {
  MAJOR=$(ls /usr/lib/postgresql)
  ip link set lo up
  pg_createcluster "$MAJOR" "store$1" --port "$1" "${@:2}" --start >/dev/null
  as postgres psql -q --port "$1" -c "CREATE ROLE alice LOGIN PASSWORD 'secret'" -c 'CREATE DATABASE metrics OWNER alice'
  # shellcheck disable=SC2034
  STORE=postgresql://alice:secret@127.0.0.1:$1/metrics
}
