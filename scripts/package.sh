#!/usr/bin/env bash
# Builds two Debian packages in target/debian: the store's extension, and the CLI with the gateway's.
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
# dpkg-shlibdeps wants to find one.
touch "$work/debian/control"

# Copies the staged extension $1 into the tree $2.
add_extension() {
  install -D -m 644 "$STAGE$PG_LIB/$1.so" "$2$PG_LIB/$1.so"
  install -D -m 644 -t "$2$PG_SHARE/extension" "$STAGE$PG_SHARE/extension/$1"[.-]*
}

# The licence, then the notices of the crates that are linked into those that the arguments name.
copyright() {
  local crate version licence notice
  echo "pg_timecrypt is under the Apache License 2.0: see /usr/share/common-licenses/Apache-2.0."
  echo "Copyright the authors of pg_timecrypt. It is linked with the Rust crates below."
  cargo tree --quiet --locked --edges normal,no-proc-macro --prefix none --format '{p} {l}' "${@/#/--package=}" |
    sed '/ (\//d; s/ (\*)$//' | sort -u | while read -r crate version licence; do
    [ -n "$crate" ] || continue
    printf '\n==== %s %s: %s\n' "$crate" "$version" "$licence"
    for notice in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-${version#v}"/{LICEN[CS]E,COPYRIGHT,NOTICE}*; do
      if [ -f "$notice" ] && ! grep -q 'TERMS AND CONDITIONS FOR USE' "$notice"; then cat "$notice"; fi
    done
  done
}

# Packs the tree of the package $1, whose version is $2 and whose crates follow. Standard input has the
# rest of its control file, with @LIBRARIES@ for the packages that its programs are linked to.
pack() {
  local name=$1 version=$2 tree=$work/debian/$1 fields programs libraries
  local documents=$tree/usr/share/doc/$name file=$PACKAGES/$1_$2_$ARCHITECTURE.deb
  shift 2
  fields=$(cat)
  mkdir -p "$tree/DEBIAN" "$documents"
  copyright "$@" >"$documents/copyright"
  printf '%s (%s) unstable; urgency=medium\n\n  * Built from pg_timecrypt %s.\n\n -- %s  %s\n' \
    "$name" "$version" "$VERSION" "$MAINTAINER" "$(date -uRd "@$SOURCE_DATE_EPOCH")" |
    gzip -9n >"$documents/changelog.Debian.gz"

  mapfile -t programs < <(find "$tree" -name '*.so' -o -path '*/usr/bin/*')
  strip --strip-unneeded --remove-section=.comment "${programs[@]}"
  # The extensions take most of their symbols from the server, which is no cause for a warning.
  libraries=$(cd "$work" && dpkg-shlibdeps --warnings=0 -O "${programs[@]}")
  (cd "$tree" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$tree/DEBIAN/md5sums"
  printf '%s\n' "Package: $name" "Version: $version" "Architecture: $ARCHITECTURE" "Maintainer: $MAINTAINER" \
    "Installed-Size: $(du -sk --apparent-size "$tree/usr" | cut -f1)" "Section: database" "Priority: optional" \
    "${fields/@LIBRARIES@/${libraries#shlibs:Depends=}}" >"$tree/DEBIAN/control"
  dpkg-deb --root-owner-group --build "$tree" "$file" >/dev/null
  echo "$file"
}

# TimescaleDB is only recommended, because Debian 12 has no package of it and many build their own.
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
