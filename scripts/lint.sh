#!/usr/bin/env bash
# Formatting and lints, with warnings denied.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
cd "$ROOT"

shellcheck --external-sources scripts/*.sh .ci/run
cargo fmt --all --check
cargo clippy "${WORKSPACE[@]}" --all-targets -- -D warnings
RUSTDOCFLAGS='-D warnings' cargo doc --locked --quiet --no-deps --package timecrypt --package timecrypt-core
