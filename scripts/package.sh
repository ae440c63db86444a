#!/usr/bin/env bash
# Builds the Debian packages in target/debian: the store's extension, the CLI with the gateway's, the gateway as a
# service, and TimescaleDB's Apache edition if this machine has none installed.
# They are for this release of Debian and the PostgreSQL of PG_CONFIG. DEBFULLNAME and DEBEMAIL name
# their maintainer, and SOURCE_DATE_EPOCH their date.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
find_postgres
[ "$PG_LIB" = "/usr/lib/postgresql/$PG_MAJOR/lib" ] ||
  die "$PG_CONFIG does not belong to a Debian package of PostgreSQL; use 'make install' for this one"
cd "$ROOT"
umask 022

MAINTAINER="${DEBFULLNAME:-$(id -un)} <${DEBEMAIL:-$(id -un)@$(uname -n)}>"
ARCHITECTURE=$(dpkg --print-architecture)
# Debian's package, and the two editions from TimescaleDB's makers.
TIMESCALEDB="postgresql-$PG_MAJOR-timescaledb (>= 2.19) | timescaledb-2-postgresql-$PG_MAJOR (>= 2.19)"
TIMESCALEDB+=" | timescaledb-2-oss-postgresql-$PG_MAJOR (>= 2.19)"
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

"$ROOT/scripts/build.sh" stage
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$PACKAGES" "$work/debian"
rm -f "$PACKAGES"/*.deb
# dpkg-shlibdeps wants to find one.
touch "$work/debian/control"

# Copies the staged extension $1 into the tree $2.
add_extension() {
  install -D -m 644 "$STAGE$PG_LIB/$1.so" "$2$PG_LIB/$1.so"
  install -D -m 644 -t "$2$PG_SHARE/extension" "$STAGE$PG_SHARE/extension/$1"[.-]*
}

# Packs the tree of the package $1, whose version is $2 and whose crates follow. Standard input has the
# rest of its control file, with @LIBRARIES@ for the packages that its programs are linked to.
pack() {
  local name=$1 version=$2 tree=$work/debian/$1 fields programs libraries=
  local documents=$tree/usr/share/doc/$name file=$PACKAGES/$1_$2_$ARCHITECTURE.deb
  shift 2
  fields=$(cat)
  mkdir -p "$tree/DEBIAN" "$documents"
  [ -e "$documents/copyright" ] || copyright "$@" >"$documents/copyright"
  printf '%s (%s) unstable; urgency=medium\n\n  * Built from pg_timecrypt %s.\n\n -- %s  %s\n' \
    "$name" "$version" "$VERSION" "$MAINTAINER" "$(date -uRd "@$SOURCE_DATE_EPOCH")" |
    gzip -9n >"$documents/changelog.Debian.gz"

  mapfile -t programs < <(find "$tree" -name '*.so' -o -path '*/usr/bin/*')
  if [ ${#programs[@]} -gt 0 ]; then
    strip --strip-unneeded --remove-section=.comment "${programs[@]}"
    # The extensions take most of their symbols from the server, which is no cause for a warning.
    libraries=$(cd "$work" && dpkg-shlibdeps --warnings=0 -O "${programs[@]}")
  fi
  (cd "$tree" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$tree/DEBIAN/md5sums"
  printf '%s\n' "Package: $name" "Version: $version" "Architecture: $ARCHITECTURE" "Maintainer: $MAINTAINER" \
    "Installed-Size: $(du -sk --apparent-size "$tree/usr" | cut -f1)" "Section: database" "Priority: optional" \
    "${fields/@LIBRARIES@/${libraries#shlibs:Depends=}}" >"$tree/DEBIAN/control"
  dpkg-deb --root-owner-group --build "$tree" "$file" >/dev/null
  echo "$file"
}

# TimescaleDB is only recommended, because many build their own.
store=postgresql-$PG_MAJOR-timecrypt
add_extension pg_timecrypt "$work/debian/$store"
pack "$store" "$VERSION-1" pg_timecrypt <<EOF
Depends: @LIBRARIES@, postgresql-$PG_MAJOR
Recommends: $TIMESCALEDB
Description: PostgreSQL extension that sums encrypted time series
 The extension pg_timecrypt makes a PostgreSQL $PG_MAJOR server with TimescaleDB a
 store for encrypted time series. It adds up ciphertext and holds no keys, so
 its clients need not trust it.
EOF

# The command needs no server. Only its gateway does.
tree=$work/debian/timecrypt
add_extension timecrypt_fdw "$tree"
stage_cli "$tree/usr" vendor-completions
gzip -9n "$tree"/usr/share/man/man1/*
mkdir -p "$tree/usr/share/doc/timecrypt"
cp -r --no-preserve=mode ./*.md docs contrib "$tree/usr/share/doc/timecrypt"
pack timecrypt "$VERSION-1+pg$PG_MAJOR" timecrypt-cli timecrypt_fdw <<EOF
Depends: @LIBRARIES@, tzdata
Recommends: postgresql-$PG_MAJOR, $TIMESCALEDB
Suggests: $store
Description: client and SQL gateway for encrypted time series
 The timecrypt command imports, queries and shares time series that are kept
 encrypted in a pg_timecrypt store, and verifies every answer.
 .
 The extension timecrypt_fdw shows them as ordinary tables in a PostgreSQL $PG_MAJOR
 on this machine, for psql, Grafana and Telegraf.
EOF

tree=$work/debian/timecrypt-gateway
install -D -m 644 -t "$tree/usr/lib/systemd/system" packaging/timecrypt-gateway.service
install -D -m 755 -t "$tree/DEBIAN" packaging/{postinst,prerm}
install -D -m 644 <(copyright timecrypt-core | sed 's/ It is linked.*//;2q') "$tree/usr/share/doc/timecrypt-gateway/copyright"
pack timecrypt-gateway "$VERSION-1+pg$PG_MAJOR" <<EOF
Depends: timecrypt (= $VERSION-1+pg$PG_MAJOR), postgresql-$PG_MAJOR, $TIMESCALEDB, adduser
Description: SQL gateway for encrypted time series, as a service
 This brings all that "timecrypt gateway" needs, a system user for it, and a
 unit for systemd.
EOF

# Debian 12 has no package of it. This one has the name of Debian's, and a version that any of those replaces.
if [ ! -e "$PG_SHARE/extension/timescaledb.control" ]; then
  name=postgresql-$PG_MAJOR-timescaledb
  cp -r --no-preserve=mode "$DEBIAN_TIMESCALEDB" "$work/debian/$name"
  mv "$work/debian/$name/usr/share/doc/"{timescaledb,"$name"}
  version=$(sed -n "s/^default_version = '\(.*\)'/\1/p" "$DEBIAN_TIMESCALEDB$PG_SHARE/extension/timescaledb.control")
  pack "$name" "$version-0~timecrypt" <<EOF
Depends: @LIBRARIES@, postgresql-$PG_MAJOR
Conflicts: timescaledb-2-loader-postgresql-$PG_MAJOR
Description: time-series extension for PostgreSQL (Apache edition)
 TimescaleDB for PostgreSQL $PG_MAJOR, built from Debian's source package.
EOF
fi
