#!/usr/bin/env bash
# Compiles the extensions with clippy for each supported PostgreSQL but that of PG_CONFIG, which
# `make lint` covers. The headers are Debian's if they are installed, and else conda-forge's.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
cd "$ROOT"

install_from_conda_forge() {
  say "Installing PostgreSQL $1 in $2"
  rm -rf "$2"
  logged "$CACHE/micromamba.log" micromamba create --yes --prefix "$2" --override-channels --channel conda-forge "postgresql=$1"
  # That build was configured with an old glibc, which had this header.
  echo '#include <locale.h>' >"$2/include/server/xlocale.h"
}

for major in "${PG_MAJORS[@]}"; do
  [ "$major" != "$PG_MAJOR" ] || continue
  folder=$CACHE/postgresql-$major
  if [ -e "/usr/include/postgresql/$major/server/postgres.h" ]; then
    folder=/usr/lib/postgresql/$major
  elif [ ! -e "$folder/include/server/xlocale.h" ]; then
    command -v micromamba >/dev/null || { say "SKIPPED: PostgreSQL $major, which takes its headers or micromamba"; continue; }
    install_from_conda_forge "$major" "$folder"
  fi
  say "Checking the extensions for PostgreSQL $major"
  PGRX_PG_CONFIG_PATH=$folder/bin/pg_config cargo clippy --release --quiet --locked --workspace --lib \
    --no-default-features --features "pg$major,oblivious,public-key" -- -D warnings
done
