#!/usr/bin/env bash
# Builds the CLI and the extensions, and puts them in a private copy of PostgreSQL.
# With the argument "install", puts them in PostgreSQL's own folders instead (honours DESTDIR).

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
cd "$ROOT"
umask 022
STAGE=$TARGET/stage-pg$PG_MAJOR

stage_extension() {
  say "Building $1"
  logged "$TARGET/$1.log" cargo pgrx package --package "$1" --pg-config "$PGRX_PG_CONFIG_PATH" \
    --no-default-features --features "pg$PG_MAJOR" --out-dir "$STAGE"
}

# Replaces changed files instead of overwriting them, since a running server has them mapped.
copy_tree() {
  local file
  (cd "$1" && find . -type f) | while read -r file; do
    cmp -s "$1/$file" "$2/$file" || install -D -m 755 "$1/$file" "$2/$file"
  done
}

# PostgreSQL finds its files relative to its binary, so a copy runs from any folder.
copy_postgres() {
  local folder version
  version=$(cksum <"$PG_BIN/postgres")$(ls "$PG_LIB")
  [ "$version" = "$(cat "$PREFIX/version" 2>/dev/null)" ] && return
  rm -rf "$PREFIX"
  mkdir -p "$BIN"
  cp -L "$PG_BIN"/{postgres,initdb,pg_ctl,psql,pg_dump,pg_restore,pg_isready} "$BIN"
  for folder in "$PG_LIB" "$PG_SHARE"; do
    mkdir -p "$PREFIX$folder"
    tar -C "$folder" --exclude=bitcode --exclude=man -chf - . | tar -C "$PREFIX$folder" -xf -
  done
  echo "$version" >"$PREFIX/version"
}

say "Building timecrypt"
cargo build --release --locked --quiet --package timecrypt-cli
rm -rf "$STAGE"
stage_extension pg_timecrypt
stage_extension timecrypt_fdw

if [ "${1:-}" = install ]; then
  copy_tree "$STAGE" "${DESTDIR:-}"
  install -D -m 755 "$TARGET/release/timecrypt" "${DESTDIR:-}${bindir:-/usr/local/bin}/timecrypt"
  exit
fi

copy_postgres
if [ -n "$TIMESCALEDB_ROOT" ]; then
  copy_tree "$TIMESCALEDB_ROOT" "$PREFIX"
elif [ ! -e "$PG_SHARE/extension/timescaledb.control" ]; then
  copy_tree "$DEBIAN_TIMESCALEDB" "$PREFIX"
fi
copy_tree "$STAGE" "$PREFIX"
install -m 755 "$TARGET/release/timecrypt" "$BIN/timecrypt"
