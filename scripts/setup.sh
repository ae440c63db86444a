#!/usr/bin/env bash
# Installs what the build needs: packages and TimescaleDB. Does nothing twice.
# With the argument "lint", also the linters; with "test", also what only the tests use; with
# "package", also Debian's tools. Linting and installing leave TimescaleDB out.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

can_use_apt() {
  [ -e /etc/debian_version ] && command -v apt-get >/dev/null && { is_root || command -v sudo >/dev/null; }
}

apt_install() {
  can_use_apt || die "missing: $*. These are Debian's package names: install them, or their" \
    "counterparts on this system, and run this again."
  say "Installing $*"
  privileged apt-get update -qq || say "Some package lists could not be updated"
  logged "$CACHE/apt.log" \
    privileged env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
}

has_libclang() {
  [ -n "${LIBCLANG_PATH:-}" ] ||
    compgen -G '/usr/lib/llvm-*/lib/libclang.so' >/dev/null ||
    compgen -G '/usr/lib*/libclang.so*' >/dev/null
}

install_tools() {
  local missing=()
  command -v cc >/dev/null || missing+=(build-essential)
  command -v pkg-config >/dev/null || missing+=(pkg-config)
  command -v openssl >/dev/null || missing+=(openssl)
  pkg-config --exists openssl 2>/dev/null || missing+=(libssl-dev)
  has_libclang || missing+=(libclang-dev)
  [ -d /usr/share/zoneinfo ] || missing+=(tzdata)
  if [ "${1:-}" = lint ]; then
    command -v shellcheck >/dev/null || missing+=(shellcheck)
    command -v npm >/dev/null || missing+=(npm)
    cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
  fi
  if [[ ${1:-} = @(lint|test|bench|package) ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
  fi
  if [ "${1:-}" = package ]; then
    command -v dpkg-shlibdeps >/dev/null || missing+=(dpkg-dev)
    command -v musl-gcc >/dev/null || missing+=(musl-tools)
    [ -d "$(rustc --print target-libdir --target "$STATIC_TARGET")" ] || rustup target add "$STATIC_TARGET"
  fi
  if [ "${1:-}" = acceptance ]; then
    [ -x /usr/sbin/debootstrap ] || missing+=(debootstrap)
  fi
  # Without these, the tests of clocks that jump, of PKCS #11 tokens and of reports are skipped.
  if [ "${1:-}" = test ] && can_use_apt; then
    compgen -G '/usr/lib/*/faketime/libfaketimeMT.so.1' >/dev/null || missing+=(libfaketime)
    [ -e /usr/lib/softhsm/libsofthsm2.so ] || missing+=(softhsm2)
    command -v chromium >/dev/null || missing+=(chromium)
  fi
  if [ "${1:-}" = test ]; then
    command -v strace >/dev/null || missing+=(strace)
  fi
  # The bindings to PostgreSQL are formatted as they are generated.
  cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
  [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

# Unpacks the package $1 unless there is the program $2. To install it would start a service.
unpack() {
  if [ -x "$2" ] || ! can_use_apt; then return; fi
  local libraries
  apt-cache show "$1" >/dev/null 2>&1 || privileged apt-get update -qq
  mapfile -t libraries < <(apt-cache depends --important "$1" | sed -n '/libjs-/d; s/^ *Depends: \(lib[^ ]*\)$/\1/p')
  apt_install --no-upgrade "${libraries[@]}"
  mkdir -p "$CACHE/$1"
  (cd "$CACHE/$1" && logged log apt-get download "$1" && dpkg-deb --extract "$1"_*.deb .)
}

install_pgspot() {
  [ -x "$PGSPOT/bin/pgspot" ] && return
  say "Installing pgspot in $PGSPOT"
  logged "$CACHE/pip.log" python3 -m venv --clear "$PGSPOT"
  logged "$CACHE/pip.log" "$PGSPOT/bin/pip" install "pgspot==$PGSPOT_VERSION"
}

install_eslint() {
  [ -x "$ESLINT/node_modules/.bin/eslint" ] && return
  say "Installing ESLint in $ESLINT"
  logged "$CACHE/npm.log" npm install --prefix "$ESLINT" --ignore-scripts "eslint@$ESLINT_VERSION"
}

install_python_tools() {
  [ -e "$PYTHON_TOOLS/complete" ] && return
  say "Installing Python's tools in $PYTHON_TOOLS"
  logged "$CACHE/pip.log" python3 -m venv --clear "$PYTHON_TOOLS"
  logged "$CACHE/pip.log" "$PYTHON_TOOLS/bin/pip" install "${PYTHON_LISTS[@]/#/--requirement=}"
  touch "$PYTHON_TOOLS/complete"
}

has_postgres() {
  command -v "$PG_CONFIG" >/dev/null &&
    [ -x "$("$PG_CONFIG" --bindir 2>/dev/null)/initdb" ] &&
    [ -e "$("$PG_CONFIG" --includedir-server)/postgres.h" ]
}

install_postgres() {
  has_postgres && return
  [ "$PG_CONFIG" = pg_config ] || die "$PG_CONFIG does not belong to a PostgreSQL server with headers"
  can_use_apt || die "missing: PostgreSQL 15 to 18 with its server headers. Install it" \
    "(https://www.postgresql.org/download/) and set PG_CONFIG."
  command -v pg_lsclusters >/dev/null || apt_install postgresql-common
  local major no_cluster=/etc/postgresql-common/createcluster.d/pg_timecrypt.conf
  major=$(find /usr/lib/postgresql -name initdb 2>/dev/null | cut -d/ -f5 | sort -n | tail -n 1 || true)
  major=${major:-$(/usr/share/postgresql-common/supported-versions | tail -n 1)}
  # Debian's package would create and start a system cluster that nobody asked for.
  privileged mkdir -p "$(dirname "$no_cluster")"
  echo 'create_main_cluster = false' | privileged tee "$no_cluster" >/dev/null
  local status=0
  (apt_install "postgresql-$major" "postgresql-server-dev-$major") || status=$?
  privileged rm "$no_cluster"
  return $status
}

# Debian 13 packages the Apache edition, for one PostgreSQL only. Its source package builds for
# the others up to 17, on Debian 12 too, and the result stays out of the system's folders.
build_debian_timescaledb() {
  local missing=() work=$CACHE/timescaledb-build mirror release=trixie
  if [ "$PG_MAJOR" -ge 18 ]; then release=forky; fi
  command -v cmake >/dev/null || missing+=(cmake)
  command -v dpkg-source >/dev/null || missing+=(dpkg-dev)
  [ -e /usr/include/gssapi/gssapi.h ] || missing+=(libkrb5-dev)
  [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"

  mirror=$(debian_mirror)
  say "Building Debian's TimescaleDB (Apache edition) for PostgreSQL $PG_MAJOR (once)"
  rm -rf "$work"
  mkdir -p "$work/lists/partial" "$work/cache"
  echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" >"$work/sources.list"
  local apt=(apt-get -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
  (
    cd "$work"
    logged log "${apt[@]}" update
    logged log "${apt[@]}" source timescaledb
    logged log cmake -S timescaledb-*/ -B build -DCMAKE_BUILD_TYPE=Release -DAPACHE_ONLY=1 \
      -DPG_CONFIG="$PG_BIN/pg_config" -DUSE_TELEMETRY=OFF -DSEND_TELEMETRY_DEFAULT=OFF \
      -DREGRESS_CHECKS=OFF -DTAP_CHECKS=OFF -DWARNINGS_AS_ERRORS=OFF
    logged log env MAKEFLAGS= make -C build -j "$(nproc)" install DESTDIR="$work/root"
    install -D -m 644 timescaledb-*/debian/copyright root/usr/share/doc/timescaledb/copyright
  )
  mv "$work/root" "$DEBIAN_TIMESCALEDB"
  rm -rf "$work"
}

install_timescaledb() {
  if [ -n "$TIMESCALEDB_ROOT" ]; then
    [ -e "$TIMESCALEDB_ROOT$PG_SHARE/extension/timescaledb.control" ] ||
      die "TIMESCALEDB_ROOT holds no TimescaleDB for PostgreSQL $PG_MAJOR"
  elif [ ! -e "$PG_SHARE/extension/timescaledb.control" ] && [ ! -d "$DEBIAN_TIMESCALEDB" ]; then
    [ -e /etc/debian_version ] || die "missing: TimescaleDB 2.19 or later for PostgreSQL $PG_MAJOR." \
      "See https://github.com/timescale/timescaledb for its packages."
    build_debian_timescaledb
  fi
}

command -v cargo >/dev/null || die "missing: Rust. Get it from https://rustup.rs and run this again."
mkdir -p "$CACHE"
install_tools "$@"
if [ "${1:-}" = lint ]; then
  install_pgspot
  install_eslint
  unpack prometheus "$PROMTOOL"
fi
if [[ ${1:-} = @(lint|test|bench|package) ]]; then install_python_tools; fi
if [ "${1:-}" = test ]; then unpack pgbouncer "$PGBOUNCER"; fi
install_postgres
find_postgres
[[ " ${PG_MAJORS[*]} " = *" $PG_MAJOR "* ]] ||
  die "PostgreSQL $PG_MAJOR is not supported; set PG_CONFIG to one of the versions ${PG_MAJORS[*]}"
case ${1:-} in
  lint | install | acceptance) ;;
  package) TIMESCALEDB_ROOT='' install_timescaledb ;;
  *) install_timescaledb ;;
esac
