#!/usr/bin/env bash
# Builds a tarball in target/debian with a `timecrypt` that needs no library, for any Linux of this architecture.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
cd "$ROOT"
umask 022

say "Building the static command"
# Where systems keep the roots that sslrootcert=system means.
OPENSSL_CONFIG_DIR=/etc/ssl cargo build --release --quiet --locked --package timecrypt-cli --bin timecrypt \
  --features vendored-openssl --target "$STATIC_TARGET"

name=timecrypt-$VERSION-$(uname -m)-linux
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
TARGET=$TARGET/$STATIC_TARGET stage_cli "$work/$name" site-functions
strip "$work/$name/bin/timecrypt"
cp LICENSE README.md "$work/$name"
{
  copyright timecrypt-cli | sed 's,/usr/share/common-licenses/Apache-2.0,LICENSE,'
  printf '\n==== OpenSSL: Apache-2.0\n\n==== musl\n'
  cat /usr/share/doc/musl/copyright
} >"$work/$name/NOTICES"
mkdir -p "$PACKAGES"
tar -C "$work" --sort=name --owner=0 --group=0 -czf "$PACKAGES/$name.tar.gz" "$name"
echo "$PACKAGES/$name.tar.gz"
