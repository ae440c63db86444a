#!/usr/bin/env bash
# Formatting and lints, with warnings denied.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
cd "$ROOT"

shellcheck --external-sources scripts/*.sh .ci/run packaging/{postinst,prerm,tests/*.sh}
logged "$CACHE/promtool.log" "$PROMTOOL" check rules contrib/prometheus/alerts.yml
logged "$CACHE/promtool.log" "$PROMTOOL" test rules contrib/prometheus/alerts_test.yml
# PostgreSQL forbids a SET clause on a procedure that commits. pgspot still checks that this one sets
# its path in each transaction. Setting its caller's path is the job of _enter_schema, whose names must all be qualified.
# It cannot read the SQL standard's form of a function's body, whose names are bound when that is created.
check_sql() {
  local file=$CACHE/pgspot-$$.sql
  perl -0777 -pe 's/^CREATE (OR REPLACE )?FUNCTION [^;\$]*?(\bRETURN\s[^;]*;|BEGIN ATOMIC.*?^END;)//gms' >"$file"
  logged "$CACHE/pgspot.log" "$PGSPOT/bin/pgspot" --proc-without-search-path 'timecrypt.refresh_rollups(table_id bytea)' \
    --proc-without-search-path 'timecrypt._enter_schema(table_id bytea)' "$@" "$file"
  rm "$file"
}
for extension in . client/fdw; do extension_script "$extension" | check_sql; done
sed -n '/^pub const SCRIPT/,/^);/p' client/lib/src/store/stock.rs | grep -o '"[a-z_/]*"' | tr -d '"' |
  while read -r name; do cat "src/sql/$name.sql"; done | check_sql
check_sql <src/sql/shard.sql
# PS002 and PS015 are CREATE OR REPLACE, which PostgreSQL allows a script only for the extension's own objects.
find sql/upgrades -name '*.sql' | while read -r script; do check_sql --ignore PS002 --ignore PS015 <"$script"; done
(
  cd opener
  "$PYTHON_TOOLS/bin/ruff" check --quiet --config pyproject.toml . ../client/fdw/tests/frameworks
  "$PYTHON_TOOLS/bin/ruff" format --check --config pyproject.toml . ../client/fdw/tests/frameworks
  "$PYTHON_TOOLS/bin/mypy" --strict
)
(
  cd client/python
  "$PYTHON_TOOLS/bin/ruff" check --quiet --config pyproject.toml . ../../benchmark
  "$PYTHON_TOOLS/bin/ruff" format --check --config pyproject.toml . ../../benchmark
  "$PYTHON_TOOLS/bin/mypy"
)
NODE_PATH=$ESLINT/node_modules "$ESLINT/node_modules/.bin/eslint" --config scripts/eslint.config.cjs --max-warnings 0 client/cli/src scripts
cargo fmt --all --check
rustfmt --check --edition 2024 fuzz/src/main.rs
# With the build's profile and features, the macros and PostgreSQL's bindings are made once for both.
cargo clippy --release --quiet "${WORKSPACE[@]}" --all-targets --keep-going -- -D warnings
# As `cargo install` builds it: without the library's unstable feature, which the workspace turns on.
cargo clippy --release --quiet --locked --package timecrypt-cli -- -D warnings
cargo clippy --release --quiet --locked --package timecrypt-cli --no-default-features -- -D warnings
# Alone, the scheme has no clock to call.
cargo clippy --release --quiet --locked --package timecrypt-seal -- -D warnings
# With the product's versions. Clippy links nothing, so any path spares it the build of libFuzzer.
cp Cargo.lock fuzz/
CUSTOM_LIBFUZZER_PATH=/libfuzzer.a cargo clippy --release --quiet --manifest-path fuzz/Cargo.toml --target-dir "$TARGET" -- -D warnings
RUSTDOCFLAGS='-D warnings' cargo doc --release --quiet "${WORKSPACE[@]}" --lib --no-deps
