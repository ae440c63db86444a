#!/usr/bin/env bash
# Runs clippy and all tests on each supported PostgreSQL but that of PG_CONFIG, which `make test` covers, or on the
# versions that the arguments name. The server is Debian's if that is installed, and else conda-forge's.
# EDITIONS picks among the kinds of store, as for scripts/test.sh.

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

majors=("$@")
[ $# -gt 0 ] || mapfile -t majors < <(printf '%s\n' "${PG_MAJORS[@]}" | grep -vx "$PG_MAJOR")
# That one was built for another PostgreSQL.
export TIMESCALEDB_ROOT=''
failed=()
for major in "${majors[@]}"; do
  folder=$CACHE/postgresql-$major
  if [ -e "/usr/include/postgresql/$major/server/postgres.h" ]; then
    folder=/usr/lib/postgresql/$major
  elif [ ! -e "$folder/include/server/xlocale.h" ]; then
    command -v micromamba >/dev/null || die "PostgreSQL $major takes Debian's packages of it, or micromamba"
    install_from_conda_forge "$major" "$folder"
  fi
  say "Testing on PostgreSQL $major"
  export PG_CONFIG=$folder/bin/pg_config
  find_postgres
  { cargo clippy --release --quiet "${WORKSPACE[@]}" --lib -- -D warnings && make --no-print-directory test PG_CONFIG="$PG_CONFIG"; } ||
    failed+=("$major")
done
[ ${#failed[@]} = 0 ] || die "the tests failed on PostgreSQL ${failed[*]}"
