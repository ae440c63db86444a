#!/usr/bin/env bash
# Fuzzes the decoders that are named, or all, for FUZZ_SECONDS each. It starts from the test vectors.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
cd "$ROOT"
cargo +nightly fuzz --version >/dev/null 2>&1 ||
  die "missing: run 'rustup toolchain install nightly' and 'cargo install cargo-fuzz'"

# The same versions as the product. No sanitizer, since the decoders' crates forbid unsafe code.
cp Cargo.lock fuzz/
cargo +nightly fuzz build --dev --sanitizer none --no-cfg-fuzzing --strip-dead-code --target-dir fuzz/target
program=$(echo fuzz/target/*/debug/decode)

number=0
while IFS='|' read -r _ name _ value; do
  mkdir -p "fuzz/corpus/$name"
  case $value in
    text:*) printf %b "${value#text:}" ;;
    *) printf %s "${value^^}" | basenc --decode --base16 ;;
  esac >"fuzz/corpus/$name/seed-$((++number))"
done < <(grep -hE '^(in)?valid' client/lib/{vectors,findings}.txt)

if [ $# = 0 ]; then
  set -- fuzz/corpus/*
fi
mkdir -p fuzz/artifacts
failed=0
for name in "${@##*/}"; do
  log=fuzz/artifacts/$name.log
  DECODER=$name "$program" "fuzz/corpus/$name" -max_total_time="${FUZZ_SECONDS:-10}" -timeout=10 -malloc_limit_mb=256 \
    -print_final_stats=1 -artifact_prefix="fuzz/artifacts/$name-" >"$log" 2>&1 ||
    { failed=1; say "$name FAILED: see $log"; }
  printf '%-14s %9s executions\n' "$name" "$(sed -n 's/^stat::number_of_executed_units: *//p' "$log")"
done
exit $failed
