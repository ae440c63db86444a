#!/usr/bin/env bash
# Runs the benchmark on throw-away clusters, once for each edition of TimescaleDB.
# ARGS names suites and options (ARGS=--help lists them), and EDITIONS picks the editions.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
# shellcheck source=scripts/scratch.sh
. "$ROOT/scripts/scratch.sh"

read -ra arguments <<<"${ARGS:-}"
status=0
install_wheel
for edition in ${EDITIONS:-$(editions)}; do
  say "Measuring with TimescaleDB's $edition edition"
  start_servers "$edition" "max_connections = 200"
  "$TARGET/release/timecrypt-bench" --results "$TARGET/bench" "${arguments[@]}" || status=$?
  remove_servers
done
exit "$status"
