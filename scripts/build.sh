#!/usr/bin/env bash
# Builds the CLI and the extensions, and puts them in a private copy of PostgreSQL.
# With the argument "stage", only lays out the extensions in the target folder, for installing.
# With "bench" or "tests", also builds the benchmark, or that and the tests.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
cd "$ROOT"
umask 022
case ${1:-} in
  tests) targets=(--lib --bins --tests --examples) ;;
  bench) targets=(--lib --bins) ;;
  *) targets=(--lib --bin timecrypt) ;;
esac

# Lays out the extension $1 from its crate's folder $2. All its SQL is written by hand, in the files
# that lib.rs lists in order, so this gives what `cargo pgrx package` would without building that tool.
stage_extension() {
  local extension=$STAGE$PG_SHARE/extension
  install -D -m 755 "$TARGET/release/lib$1.so" "$STAGE$PG_LIB/$1.so"
  mkdir -p "$extension"
  sed "s/@CARGO_VERSION@/$VERSION/" "$2/$1.control" >"$extension/$1.control"
  extension_script "$2" >"$extension/$1--$VERSION.sql"
  find sql/upgrades -name "$1--*--*.sql" -exec cp {} "$extension" \;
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
  version=$(cksum "$PG_BIN"/{postgres,pgbench})$(ls "$PG_LIB")
  [ "$version" = "$(cat "$PREFIX/version" 2>/dev/null)" ] && return
  rm -rf "$PREFIX"
  mkdir -p "$BIN"
  cp -L "$PG_BIN"/{postgres,initdb,pg_config,pg_ctl,psql,pg_dump,pg_restore,pg_isready,pgbench} "$BIN"
  for folder in "$PG_LIB" "$PG_SHARE"; do
    mkdir -p "$PREFIX$folder"
    tar -C "$folder" --exclude=bitcode --exclude=man -chf - . | tar -C "$PREFIX$folder" -xf -
    # conda's builds have fixed paths instead, with room after each for their installer to rewrite it.
    if [ "$("$BIN/pg_config" --pkglibdir)" = "$PG_LIB" ]; then
      OLD=$folder NEW=$PREFIX perl -0777 -pi -e \
        '$room = "\0" x length $ENV{NEW}; s,(?<=\0)(\Q$ENV{OLD}\E(/zoneinfo)?)$room(?=\0),$ENV{NEW}$1,g' \
        "$BIN"/{postgres,initdb}
    fi
  done
  # Such a pg_config would send `timecrypt gateway` to the original, which lacks the extensions.
  if [ "$("$BIN/pg_config" --pkglibdir)" = "$PG_LIB" ]; then rm "$BIN/pg_config"; fi
  echo "$version" >"$PREFIX/version"
}

say "Building timecrypt and its extensions (some minutes, the first time)"
cargo build --release --quiet "${WORKSPACE[@]}" "${targets[@]}"
rm -rf "$STAGE"
stage_extension pg_timecrypt .
stage_extension timecrypt_fdw client/fdw

if [ "${1:-}" = stage ]; then exit; fi

copy_postgres
if [ -n "$TIMESCALEDB_ROOT" ]; then
  copy_tree "$TIMESCALEDB_ROOT" "$PREFIX"
elif [ ! -e "$PG_SHARE/extension/timescaledb.control" ]; then
  copy_tree "$DEBIAN_TIMESCALEDB" "$PREFIX"
fi
copy_tree "$STAGE" "$PREFIX"
install -m 755 "$TARGET/release/timecrypt" "$BIN/timecrypt"
