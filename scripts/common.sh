# shellcheck shell=bash
# Paths and helpers that the other scripts source.
#
# PG_CONFIG         the PostgreSQL to build for (default: pg_config on PATH)
# TIMESCALEDB_ROOT  a TimescaleDB installed with DESTDIR, to use in place of PostgreSQL's own
# TIMECRYPT_DEV     where the private PostgreSQL and its clusters live

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PG_CONFIG=${PG_CONFIG:-pg_config}
TIMESCALEDB_ROOT=${TIMESCALEDB_ROOT:-}
# shellcheck disable=SC2034
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
# shellcheck disable=SC2034
PACKAGES=$TARGET/debian
# shellcheck disable=SC2034
VERSION=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$ROOT/Cargo.toml")
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/pg_timecrypt
# shellcheck disable=SC2034
PG_MAJORS=(15 16 17 18)
PGSPOT_VERSION=0.9.4
ESLINT_VERSION=9.39.1
# shellcheck disable=SC2034
ESLINT=$CACHE/eslint-$ESLINT_VERSION
# shellcheck disable=SC2034
PGSPOT=$CACHE/pgspot-$PGSPOT_VERSION
# shellcheck disable=SC2034
PYTHON_LISTS=("$ROOT/opener/requirements.txt" "$ROOT/client/fdw/tests/frameworks/requirements.txt" "$ROOT/client/python/requirements.txt")
# shellcheck disable=SC2034
PYTHON_TOOLS=$CACHE/python-$(cat "${PYTHON_LISTS[@]}" | cksum | cut -d' ' -f1)
# shellcheck disable=SC2034
PGBOUNCER=$(command -v pgbouncer || echo "$CACHE/pgbouncer/usr/sbin/pgbouncer")
# shellcheck disable=SC2034
PROMTOOL=$(command -v promtool || echo "$CACHE/prometheus/usr/bin/promtool")
# shellcheck disable=SC2034
STATIC_TARGET=$(uname -m)-unknown-linux-musl
# `make env` puts a private PostgreSQL first on PATH, and nothing may be built for that copy.
PATH=$(tr : '\n' <<<"$PATH" | while read -r folder; do
  [[ $folder = */prefix/* && -e ${folder%%/prefix/*}/prefix/version ]] || printf %s: "$folder"
done)$HOME/.cargo/bin
# A server that inherits these adds a Rust backtrace to the detail of some SQL errors.
unset RUST_BACKTRACE RUST_LIB_BACKTRACE

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
is_root() { [ "$(id -u)" = 0 ]; }
privileged() { if is_root; then "$@"; else sudo "$@"; fi; }

# Runs a command with its output in a log, which is shown only on failure.
logged() {
  local log=$1
  shift
  "$@" >"$log" 2>&1 || { tail -n 40 "$log" >&2; die "$1 failed; its output is in $log"; }
}

# Sets the variables that depend on PostgreSQL being installed.
# shellcheck disable=SC2034
find_postgres() {
  command -v "$PG_CONFIG" >/dev/null || die "cannot run $PG_CONFIG; run 'make setup' or set PG_CONFIG"
  PG_BIN=$("$PG_CONFIG" --bindir)
  PG_LIB=$("$PG_CONFIG" --pkglibdir)
  PG_SHARE=$("$PG_CONFIG" --sharedir)
  PG_MAJOR=$("$PG_CONFIG" --version | sed 's/^PostgreSQL \([0-9]*\).*/\1/')
  # One spelling of the path, or cargo rebuilds the bindings.
  export PGRX_PG_CONFIG_PATH=$PG_BIN/pg_config
  # Every cargo command takes the whole workspace, or each would build the dependencies its own way.
  WORKSPACE=(--locked --workspace --no-default-features --features "pg$PG_MAJOR,oblivious,public-key")
  STAGE=$TARGET/stage-pg$PG_MAJOR
  DEBIAN_TIMESCALEDB=$CACHE/timescaledb-$(printf %s "$PG_BIN" | cksum | cut -d' ' -f1)

  # PostgreSQL refuses to run as root, and its user must be able to reach the folder.
  local base=${XDG_STATE_HOME:-$HOME/.local/state}/pg_timecrypt
  if is_root; then base=/var/lib/pg_timecrypt-dev; fi
  DEV=${TIMECRYPT_DEV:-$base/$(printf %s "$ROOT $PG_BIN $TIMESCALEDB_ROOT" | cksum | cut -d' ' -f1)}
  PREFIX=$DEV/prefix
  BIN=$PREFIX$PG_BIN
  SERVER_USER=$(id -un)
  if is_root; then
    SERVER_USER=postgres
    id "$SERVER_USER" >/dev/null 2>&1 || SERVER_USER=nobody
  fi
}

as_server() {
  if is_root; then (cd / && runuser -u "$SERVER_USER" -- "$@"); else "$@"; fi
}

# Makes a folder that only the server's user can enter.
server_folder() {
  (umask 022 && mkdir -p "$(dirname "$1")")
  install -d -m 700 -o "$SERVER_USER" "$1"
}

# Prints the script of the extension in the folder $1: the files that its lib.rs lists, in order.
extension_script() {
  local file
  sed -n 's/^extension_sql_file!("\([^"]*\)".*/\1/p' "$1/src/lib.rs" | while read -r file; do
    cat "$1/src/$file"
  done
}

# Lays out the CLI, its manual pages and its completions under the prefix $1. $2 is the folder in which
# zsh looks there.
stage_cli() {
  local cli=$TARGET/release/timecrypt share=$1/share
  install -D -m 755 "$cli" "$1/bin/timecrypt"
  "$cli" man-pages "$share/man/man1"
  mkdir -p "$share"/{bash-completion/completions,"zsh/$2",fish/vendor_completions.d}
  "$cli" completions bash >"$share/bash-completion/completions/timecrypt"
  "$cli" completions zsh >"$share/zsh/$2/_timecrypt"
  "$cli" completions fish >"$share/fish/vendor_completions.d/timecrypt.fish"
}

# Prints the licence, then the notices of the crates that are linked into those that the arguments name.
copyright() {
  local crate version licence notice
  echo "pg_timecrypt is under the Apache License 2.0: see /usr/share/common-licenses/Apache-2.0."
  echo "Copyright the authors of pg_timecrypt. It is linked with the Rust crates below."
  cargo tree --quiet --locked --edges normal,no-proc-macro --prefix none --format '{p} {l}' "${@/#/--package=}" |
    sed '/ (\//d; s/ (\*)$//' | sort -u | while read -r crate version licence; do
    [ -n "$crate" ] || continue
    printf '\n==== %s %s: %s\n' "$crate" "$version" "$licence"
    for notice in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-${version#v}"/{LICEN[CS]E,COPYRIGHT,NOTICE}*; do
      if [ -f "$notice" ] && ! grep -q 'TERMS AND CONDITIONS FOR USE' "$notice"; then cat "$notice"; fi
    done
  done
}

# Prints the address of the Debian mirror that apt uses.
debian_mirror() {
  # shellcheck disable=SC2016
  local list=(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian')
  [ -n "$("${list[@]}")" ] || privileged apt-get update -qq >&2 || true
  "${list[@]}" | sed -n 1p | grep . || die "apt knows no Debian mirror"
}

has_community_edition() {
  compgen -G "$PREFIX$PG_LIB/timescaledb-tsl-*" >/dev/null
}
