#!/usr/bin/env bash
# Copies a hypertable from another server into an encrypted table of the same name, and makes a plain
# view for each of its continuous aggregates. Run it again to resume, or to fetch rows that are new.
#
# TIMECRYPT_GATEWAY  the gateway's URL
# SCHEMA             the gateway's schema for the table and its views (default: encrypted)
# SLICE              how much time one transaction copies: hour, day (the default), week or month

set -euo pipefail

die() { printf 'error: %s\n' "$*" >&2; exit 1; }
if [ $# -lt 2 ] || [ $# -gt 3 ] || [ -z "${TIMECRYPT_GATEWAY:-}" ]; then
  echo "usage: TIMECRYPT_GATEWAY=URL $0 SOURCE_URL TABLE [\"timecrypt.tags = 'host', ...\"]" >&2
  exit 2
fi
source_url=$1 table=$2 schema=${SCHEMA:-encrypted}

export PGTZ=UTC PGDATESTYLE=ISO PGCLIENTENCODING=UTF8
# Both servers must write a row as the same text. A policy that hides rows is an error, not a smaller table.
settings="SET client_min_messages = warning; SET IntervalStyle = postgres; SET extra_float_digits = 1;
          SET bytea_output = hex; SET standard_conforming_strings = on; SET row_security = off"
on_source() { psql -XqAt -v ON_ERROR_STOP=1 -v table="$table" -v schema="$schema" "$source_url" -c "$settings" "$@"; }
# Temporary tables stay in their buffers, off the disk.
on_gateway() {
  psql -XqAt -v ON_ERROR_STOP=1 -v schema="$schema" --single-transaction "$TIMECRYPT_GATEWAY" \
    -c "$settings; SET temp_buffers = '4GB'" -c "SET search_path = \"${schema//\"/\"\"}\", public" "$@"
}

# Each name comes quoted.
description=$(on_source -F $'\t' -f - <<'SQL'
SELECT format('%s.%I', c.relnamespace::regnamespace, c.relname), format('%I.%I', :'schema', c.relname),
       quote_ident(d.column_name), string_agg(quote_ident(attname), ', ' ORDER BY attnum),
       string_agg(concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
                            CASE WHEN attnotnull THEN 'NOT NULL' END), ', ' ORDER BY attnum),
       format('timecrypt.time = %L, timecrypt.table_name = %L', d.column_name,
              concat_ws('.', nullif(:'schema', 'encrypted'), c.relname)),
       format('%I.%s.%I', current_database(), c.relnamespace::regnamespace, c.relname)
FROM timescaledb_information.dimensions d
JOIN pg_class c ON c.relname = d.hypertable_name AND c.relnamespace = quote_ident(d.hypertable_schema)::regnamespace
JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
WHERE c.oid = :'table'::regclass AND d.dimension_number = 1 AND d.column_type IN ('timestamptz'::regtype, 'timestamp'::regtype)
GROUP BY c.oid, c.relname, c.relnamespace, d.column_name
SQL
)
[ -n "$description" ] || die "$table is not a hypertable that is partitioned by a timestamp"
IFS=$'\t' read -r old new time columns definitions parameters origin <<<"$description"

# What this script makes has a comment that names its source, so no second source can go into it.
mark="moved from $origin"
on_gateway -v new="$new" -v mark="$mark" -f - <<SQL
CREATE TABLE IF NOT EXISTS $new ($definitions) WITH ($parameters${3:+, $3});
SELECT format('COMMENT ON FOREIGN TABLE %s IS %L', :'new', :'mark')
WHERE obj_description(:'new'::regclass, 'pg_class') IS NULL \\gexec
SQL
check_mark() {
  local found
  found=$(on_gateway -v name="$1" -f - <<<"SELECT obj_description(to_regclass(:'name'), 'pg_class')")
  [[ $found != "moved from "* || $found = "$mark" ]] ||
    die "$1 was $found. To move $origin too, make another schema on the gateway and name it in SCHEMA."
}
check_mark "$new"

# Rows are compared as text, since not every type has an equality.
line="ROW($columns)::text"
summary="count(*), sum(('x' || left(encode(sha256(convert_to($line, 'UTF8')), 'hex'), 16))::bit(64)::bigint)"

# Adds the rows that the slice lacks, if that cannot double any. Rows that only the gateway has must
# come from writers that have moved there, and so be later than all that the source has in the slice.
top_up() {
  cat <<SQL
DO \$body\$ DECLARE stray text; BEGIN
  CREATE TEMPORARY TABLE here AS SELECT $line AS line, $time AS at FROM $new WHERE $1;
  CREATE TEMPORARY TABLE there AS SELECT $line AS line, $time AS at FROM pg_temp.incoming;
  CREATE TEMPORARY TABLE missing AS TABLE pg_temp.there EXCEPT ALL TABLE pg_temp.here;
  SELECT min(at) INTO stray FROM (TABLE pg_temp.here EXCEPT ALL TABLE pg_temp.there) AS extra
  WHERE at <= (SELECT max(at) FROM pg_temp.there);
  IF stray IS NOT NULL AND EXISTS (TABLE pg_temp.missing) THEN
    RAISE 'the encrypted table has a row at % that the source does not have, or has with other values', stray
      USING HINT = 'To copy the slice as the source has it now, delete it from the encrypted table and run this again.';
  END IF;
  INSERT INTO $new ($columns) SELECT added.* FROM pg_temp.missing, unnest(ARRAY[line::pg_temp.incoming]) AS added;
END \$body\$
SQL
}

# The encrypted table is the only record of progress, so no failure can make the two disagree.
copy_slice() {
  local range="$time >= '$1' AND $time < '$2'" wanted=$3 stored
  local copy_out="COPY (SELECT $columns FROM $old WHERE $range) TO STDOUT (FORMAT binary)"
  # A second run waits here, and then sees the rows of the first.
  local lock="DO \$body\$ BEGIN PERFORM pg_advisory_xact_lock(hashtext('timecrypt migration')); END \$body\$"
  stored=$(on_gateway -c "SELECT $summary FROM $new WHERE $range")
  if [ "$stored" = "$wanted" ]; then
    return
  elif [ "$stored" = '0|' ]; then
    on_source -c "$copy_out" | on_gateway -c "$lock" -c "DO \$body\$ BEGIN
        IF EXISTS (SELECT FROM $new WHERE $range) THEN RAISE 'another writer has added to this slice; run this again'; END IF;
      END \$body\$" -c "COPY $new ($columns) FROM STDIN (FORMAT binary)"
  else
    on_source -c "$copy_out" | on_gateway -c "$lock" -c "CREATE TEMPORARY TABLE incoming ($definitions)" \
      -c 'COPY pg_temp.incoming FROM STDIN (FORMAT binary)' -c "$(top_up "$range")"
  fi
  echo "$1: ${wanted%|*} rows in the source, and ${stored%|*} were here before" >&2
}

types="SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), E'\\n') FROM pg_attribute
       WHERE attrelid = :'name'::regclass AND attnum > 0 AND NOT attisdropped"
old_types=$(on_source -v name="$old" -f - <<<"$types")
new_types=$(on_gateway -v name="$new" -f - <<<"$types")
if lacking=$(grep -vxFf <(echo "$new_types") <<<"$old_types"); then die "$new has no column $lacking"; fi

slices=$(on_source -v slice="${SLICE:-day}" -f - <<SQL
SELECT start, start + ('1 ' || :'slice')::interval, n, hash
FROM (SELECT date_trunc(:'slice', $time), $summary FROM $old GROUP BY 1) AS slices(start, n, hash)
ORDER BY start
SQL
)
[[ $slices != *infinity* ]] || die "$old has rows at an infinite time, which an encrypted table cannot hold"
while IFS='|' read -r from to wanted; do
  if [ -n "$from" ]; then copy_slice "$from" "$to" "$wanted" </dev/null; fi
done <<<"$slices"
on_gateway -v new="$new" -f - >/dev/null <<<"SELECT timecrypt.maintain(:'new')"

# With their schemas on the path, the definitions name the table and each other without one.
views=$(on_source -v mark="$mark" -R $'\x1e' -F $'\x1f' -f - <<'SQL'
SELECT set_config('search_path', concat_ws(', ', relnamespace::regnamespace, 'public', (
           SELECT string_agg(DISTINCT quote_ident(view_schema), ', ') FROM timescaledb_information.continuous_aggregates
       )), false) AS path, oid AS id
FROM pg_class WHERE oid = :'table'::regclass \gset
-- A cast to regclass would fail for others' aggregates, in schemas that this role cannot use.
WITH RECURSIVE relations AS (
    SELECT c.oid, nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
), aggregates AS (
    SELECT i.oid AS input, view_name, view_definition, ARRAY[v.oid, m.oid] AS ids,
           (SELECT format('SELECT count(DISTINCT %I) > 1 FROM %I.%I WHERE %1$I <=', column_name, view_schema, view_name)
            FROM timescaledb_information.dimensions d WHERE (d.hypertable_schema, d.hypertable_name) = (m.nspname, m.relname)
           ) AS has_buckets_before
    FROM timescaledb_information.continuous_aggregates
    JOIN relations i ON (i.nspname, i.relname) = (hypertable_schema, hypertable_name)
    JOIN relations v ON (v.nspname, v.relname) = (view_schema, view_name)
    JOIN relations m ON (m.nspname, m.relname) = (materialization_hypertable_schema, materialization_hypertable_name)
), found AS (
    SELECT *, 0 AS depth FROM aggregates WHERE input = :id
    UNION ALL SELECT a.*, depth + 1 FROM aggregates a JOIN found ON a.input = ANY (found.ids)
)
SELECT name, has_buckets_before, format('CREATE OR REPLACE VIEW %1$s AS %2$s; COMMENT ON VIEW %1$s IS %3$L;', name, view_definition, :'mark')
FROM found, format('%I.%I', :'schema', view_name) AS name ORDER BY depth
SQL
)
made=()
while IFS=$'\x1f' read -r -d $'\x1e' name has_buckets_before definition; do
  [ -n "$name" ] || continue
  [[ " ${made[*]} " != *" $name "* ]] || die "two continuous aggregates would both be $name"
  if [ "$(on_source -c "$has_buckets_before coalesce((SELECT min($time) FROM $old), 'infinity')" </dev/null)" = t ]; then
    die "the rows are copied, but $name would lack the buckets whose rows the source has dropped." \
      "Copy that aggregate to a table of its own, and keep the source until then."
  fi
  check_mark "$name"
  on_gateway -f - <<<"$definition"
  made+=("$name")
done <<<"$views"$'\x1e'
echo "$new has $(on_gateway -c "SELECT count(*) FROM $new") rows" >&2
