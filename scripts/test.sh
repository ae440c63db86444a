#!/usr/bin/env bash
# Runs every test against throw-away clusters, once for each edition of TimescaleDB, and then those
# that need no extension against a stock store and one with shards.
# With arguments, runs that command in the tests' environment instead, such as one cargo test.
# The command "regress" runs the suites in sql/.
# EDITIONS picks among apache, community, stock and shards. On the last two it leaves slow tests out, unless
# TIMECRYPT_WHOLE is set, as it is for `make soak`.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
# shellcheck source=scripts/scratch.sh
. "$ROOT/scripts/scratch.sh"
cd "$ROOT"

regress() {
  local store=$SCRATCH/store output=$TARGET/regress-$edition suite suites=()
  for suite in sql/*.sql; do
    suite=$(basename "$suite" .sql)
    case $suite in
      setup) ;;
      community_*) if [ "$edition" = community ]; then suites+=("$suite"); fi ;;
      apache_*) if [ "$edition" = apache ]; then suites+=("$suite"); fi ;;
      *) suites+=("$suite") ;;
    esac
  done
  mkdir -p "$output"
  PGPASSWORD=$(cat "$store/password") "$(dirname "$("$PG_CONFIG" --pgxs)")/../test/regress/pg_regress" \
    --bindir "$BIN" --host 127.0.0.1 --port "$(cat "$store/port")" --user postgres \
    --inputdir . --outputdir "$output" setup "${suites[@]}" ||
    { cat "$output/regression.diffs"; return 1; }
}

can_mount() {
  mkdir -p "$SCRATCH/mount"
  mount -t tmpfs tmpfs "$SCRATCH/mount" 2>/dev/null && umount "$SCRATCH/mount"
}

# Whether this run has what the tests whose names end in _needs_$1 need.
has() {
  case $1 in
    apache | community | shards) [ "$edition" = "$1" ] ;;
    extension) ! is_stock "$edition" ;;
    stock) [ "$edition" = stock ] ;;
    pgbouncer) [ -x "$PGBOUNCER" ] ;;
    pg*) [ "$PG_MAJOR" -ge "${1#pg}" ] ;;
    root) is_root ;;
    mounts) can_mount ;;
    loops) can_mount && command -v mkfs.ext4 >/dev/null && losetup --find &>/dev/null ;;
    faketime) [ -n "$(find /usr/lib* -maxdepth 3 -name libfaketimeMT.so.1)" ] ;;
    softhsm) [ -e /usr/lib/softhsm/libsofthsm2.so ] ;;
    data) [ -n "${TIMECRYPT_REAL_DATA:-}" ] ;;
    freezing) false ;;
    *) die "a test needs \"$1\", which this script does not know" ;;
  esac
}

# Modules that only a store with the extension can pass.
NEED_THE_EXTENSION=(oblivious public_key sums_in_sql)
# Slow tests that the kind of store makes little difference to.
ABOVE_THE_STORE=(service:: turns:: real_files:: frameworks:: locks::a_key_command locks::a_token disorder::one_row disorder::a_newest)
# The tests that shards make the most difference to.
ABOUT_SHARDS=(shards:: histories:: queries:: changes:: backup:: kills:: audits::every_kind)

# Such tests are marked as ignored, so none can pass without having run.
rust_tests() {
  local test=(cargo test --release "${WORKSPACE[@]}" --no-fail-fast) name picks=() skips=() targets=(--tests)
  if is_stock "$edition"; then
    targets=(--test store --test gateway --test faults --test cli)
    test+=("${targets[@]}")
    targets=()
    for name in "${NEED_THE_EXTENSION[@]}"; do skips+=(--skip "$name::"); done
  fi
  case $edition${TIMECRYPT_WHOLE:+ whole} in
    stock) for name in "${ABOVE_THE_STORE[@]}"; do skips+=(--skip "$name"); done ;;
    shards) picks=("${ABOUT_SHARDS[@]}") ;;
  esac
  for name in $("${test[@]}" --quiet "${targets[@]}" -- --list --ignored | sed -n 's/: test$//p'); do
    has "${name##*_needs_}" || skips+=(--skip "$name")
  done
  "${test[@]}" -- --include-ignored "${skips[@]}" "${picks[@]}"
  [ ${#picks[@]} = 0 ] || say "SKIPPED: all but ${picks[*]}"
  for name in "${skips[@]}"; do
    [ "$name" = --skip ] || say "SKIPPED: $name"
  done
}

# A certificate for "localhost", so that tests can connect with sslmode=verify-full.
make_certificate() {
  server_folder "$SCRATCH/tls"
  logged "$SCRATCH/tls/log" as_server openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
    -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout "$SCRATCH/tls/key" -out "$SCRATCH/tls/certificate"
  chmod 600 "$SCRATCH/tls/key"
}

# Many tests wait for a server or a clock.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(nproc) + 1))}
export TIMECRYPT_TEST_PGBOUNCER=$PGBOUNCER TIMECRYPT_TEST_PYTEST=$PYTHON_TOOLS/bin/pytest
make_certificate
install_wheel
export TIMECRYPT_TEST_CERTIFICATE=$SCRATCH/tls/certificate
# Tests make many databases, and each would get a scheduler. Those of policies run jobs themselves.
settings=("fsync = off" "max_connections = 300" "timescaledb.max_background_workers = 0" "ssl = on"
  "ssl_cert_file = '$SCRATCH/tls/certificate'" "ssl_key_file = '$SCRATCH/tls/key'")

for edition in ${EDITIONS:-$(editions) stock shards}; do
  say "Testing with the store: $edition"
  start_servers "$edition" "${settings[@]}"
  if [ $# -gt 0 ]; then
    "$@"
  else
    is_stock "$edition" || regress
    rust_tests
  fi
  remove_servers
done
has_community_edition ||
  say "SKIPPED: the tests of the Community edition (sql/community_*), because only the Apache edition is installed"
