#!/usr/bin/env bash
# Builds the Python package's wheel in target/debian, beside the other packages. It carries this machine's OpenSSL.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
cd "$ROOT/client/python"

say "Building the wheel"
mkdir -p "$PACKAGES"
rm -f "$PACKAGES"/*.whl
PATH=$PYTHON_TOOLS/bin:$PATH logged "$CACHE/maturin.log" maturin build --release --locked --auditwheel repair --out "$PACKAGES"
echo "$PACKAGES"/*.whl
