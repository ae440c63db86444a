#!/usr/bin/env bash
# The static command runs with nothing installed, and the packages install without a compiler.

# shellcheck source=packaging/tests/common.sh
. /tests/common.sh

tar -C /opt -xzf /packages/timecrypt-*-linux.tar.gz
mkdir /opt/empty
cp /opt/timecrypt-*/bin/timecrypt /opt/empty
[[ $(chroot /opt/empty /timecrypt --version) = timecrypt* ]] || fail "the static command needs a library"

apt-get update -qq
install_packages /packages/*.deb
if command -v cc gcc clang rustc; then fail "there is a compiler"; fi
step "the packages are installed"
