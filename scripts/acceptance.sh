#!/usr/bin/env bash
# Installs what `make package` has built in a bare Debian root, and runs the scripts of packaging/tests there.
# Their servers have a network of their own. It needs root.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
is_root || exec sudo --preserve-env=CARGO_TARGET_DIR "$0" "$@"
compgen -G "$PACKAGES/timecrypt-gateway_*.deb" >/dev/null || die "run 'make package' first"

release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
bare=$CACHE/debian-$release
if [ ! -d "$bare" ]; then
  say "Making a bare Debian $release in $bare"
  rm -rf "$bare.new" && mkdir -p "$CACHE"
  logged "$CACHE/debootstrap.log" /usr/sbin/debootstrap --variant=minbase "$release" "$bare.new" "$(debian_mirror)"
  # As in a container, no package starts a service.
  printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$bare.new/usr/sbin/policy-rc.d"
  mv "$bare.new" "$bare"
fi

root=$(mktemp -d -p /var/tmp)
trap 'rm -rf --one-file-system "$root"' EXIT
cp -a "$bare/." "$root"
cp /etc/hosts /etc/resolv.conf "$root/etc"
# This machine's sources have the security updates that the packages were built against.
cp -r /etc/apt/sources.list.d/debian.sources "$root/etc/apt/sources.list.d" 2>/dev/null && rm "$root/etc/apt/sources.list"
cp -r "$PACKAGES" "$root/packages"
cp -r "$ROOT/packaging/tests" "$root/tests"

# Runs the test $1 in the root. Further arguments are for unshare. Its mounts and processes end with it.
inside() {
  say "Running $1"
  # shellcheck disable=SC2016
  unshare --mount --pid --fork --kill-child "${@:2}" bash -ec '
    mount -t proc proc "$1/proc"
    mount -t tmpfs -o mode=1777 tmpfs "$1/dev/shm"
    env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8 chroot "$1" bash "/tests/$2"' - "$root" "$1"
}

inside install.sh
inside tools.sh
inside newcomer.sh --net
inside service.sh --net
say "All passed"
