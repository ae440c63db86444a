#!/usr/bin/env bash
# All tests that a stock store and one with shards can pass. Then the seeded tests at length, once for each edition:
# kills of real processes, and mutated and forged replies.
# TIMECRYPT_KILLS and TIMECRYPT_MUTATIONS say how many. TIMECRYPT_SEED repeats a run.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
cd "$ROOT"

env -u TIMECRYPT_KILLS -u TIMECRYPT_MUTATIONS TIMECRYPT_WHOLE=1 EDITIONS="stock shards" scripts/test.sh

export TIMECRYPT_KILLS=${TIMECRYPT_KILLS:-2000} TIMECRYPT_MUTATIONS=${TIMECRYPT_MUTATIONS:-1000000}
export TIMECRYPT_SEED=${TIMECRYPT_SEED:-$RANDOM}
mkdir -p "$TARGET"

# Runs the tests whose names have $2, in the test program $1. Its whole output goes to a log.
soak() {
  local log=$TARGET/soak-$1.log start=$SECONDS
  logged "$log" scripts/test.sh cargo test --release --quiet "${WORKSPACE[@]}" --test "$1" "$2" -- --nocapture --include-ignored
  # Cargo is content with a name that matches nothing.
  grep -q '^test result: ok. [1-9]' "$log" || die "no test $2 ran; see $log"
  grep -v -e '^seed .*: killed' -e '^running' -e '^test result' -e '^\.*$' "$log"
  say "That took $((SECONDS - start)) s"
}

say "Killing processes $TIMECRYPT_KILLS times, with TIMECRYPT_SEED=$TIMECRYPT_SEED"
soak faults kills::
soak faults keys::
EDITIONS=shards soak faults shards::a_shard_that_is_killed
# Release 0.1.0 had no stock store.
TIMECRYPT_KILLS=$((TIMECRYPT_KILLS / 10 + 1)) EDITIONS=${EDITIONS:-apache} soak upgrades migration::an_upgrade_that_is_killed
say "Mutating $TIMECRYPT_MUTATIONS replies to readers, and a 50th as many to a writer"
soak store replies::mutated
soak store misled::
