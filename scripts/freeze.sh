#!/usr/bin/env bash
# Writes the folder of this version for the upgrade tests: its install scripts, a small store and its clients.
# With --replace, writes it anew, which is right only until that version is released.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
cd "$ROOT"
folder=client/cli/tests/upgrades/releases/$VERSION

case $* in
  '') [ ! -e "$folder" ] || die "$folder exists; if that version has not been released, add --replace" ;;
  --replace) ;;
  *) die "usage: scripts/freeze.sh [--replace]" ;;
esac

scripts/build.sh
old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
if [ -e "$folder" ]; then mv "$folder" "$old/folder"; fi
# Only on the Apache edition are rollups tables, whose rows can be kept.
if ! EDITIONS=apache scripts/test.sh cargo test --release "${WORKSPACE[@]}" --test upgrades -- --ignored _needs_freezing; then
  rm -rf "$folder"
  if [ -e "$old/folder" ]; then mv "$old/folder" "$folder"; fi
  die "$folder is left as it was"
fi
# As a checkout has it. Its keys are public.
chmod -R go+rX "$folder"
say "Wrote $folder"
