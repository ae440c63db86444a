#!/usr/bin/env bash
# Imports FILE with the flags in ARGS, or else made-up readings, into the table "demo" of the private
# store. Then shows verified statistics, a plot, what the store holds, the gateway's answer, and what
# a doctor can and cannot read through a view.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"
environment=$("$ROOT/scripts/dev.sh" env)
eval "$environment"
table=demo

# Prints a heading and a command, and runs it.
show() {
  printf '\n==> %s\n$' "$1"
  shift
  printf ' %q' "$@" | sed 's/\\,/,/g'
  echo
  "$@"
}

store() { psql -X -v ON_ERROR_STOP=1 -P pager=off -P footer=off "$TIMECRYPT_STORE" "$@"; }
gateway() { psql -X -v ON_ERROR_STOP=1 -P pager=off -P footer=off "$TIMECRYPT_GATEWAY" "$@"; }

# Two weeks of three rooms, one reading a minute.
readings() {
  LC_ALL=C awk 'BEGIN {
    srand(1)
    split("kitchen office cellar", rooms)
    print "time,room,temperature,humidity"
    for (minute = 0; minute < 14 * 1440; minute++) {
      warmth = sin((minute - 540) / 1440 * 6.2832) + minute / 15000
      for (room = 1; room <= 3; room++)
        printf "2025-03-%02dT%02d:%02d:00Z,%s,%.2f,%d\n", 1 + int(minute / 1440), int(minute / 60) % 24, minute % 60,
          rooms[room], 24 - 3 * room + (4 - room) * warmth + rand(), 35 + 8 * room - 4 * warmth + 3 * rand()
    }
  }'
}

# ARGS is split as a shell would, so that it can quote a name with spaces.
flags=()
eval "flags=(${ARGS:-})"

timecrypt tables drop "$table" 2>/dev/null || timecrypt tables forget "$table" 2>/dev/null
if [ -n "${FILE:-}" ]; then
  show "Encrypting $FILE into the store" timecrypt import "$table" "$FILE" "${flags[@]}"
else
  readings | show "Encrypting made-up readings into the store" timecrypt import "$table" - --tag room "${flags[@]}"
fi

# The field to show is the first number that is not a part of the date or an id.
columns=$(timecrypt tables show "$table" --format json)
mapfile -d '' -t chosen < <(store -At -z -0 -v columns="$columns" -v table="$table" <<'SQL'
WITH c AS (SELECT value ->> 'name' AS name, value ->> 'role' AS role, ordinality - 1 AS id
           FROM json_array_elements(:'columns') WITH ORDINALITY)
SELECT (SELECT name FROM c WHERE role = 'time'), c.name, quote_ident(f.schema_name), quote_ident(f.column_name),
       coalesce((SELECT name FROM c WHERE role = 'tag' ORDER BY id LIMIT 1), '')
FROM c JOIN timecrypt.fields f ON f.table_name = :'table' AND f.column_id = c.id
WHERE c.role = 'field' AND f.has_digests
ORDER BY c.name ~* '^(year|month|day|hour|minute|second|id|index|column1)$', c.id LIMIT 1
SQL
)
[ ${#chosen[@]} -gt 0 ] || die "the file has no column of numbers to show"
time=${chosen[0]} field=${chosen[1]} schema=${chosen[2]} column=${chosen[3]} tag=${chosen[4]}

show "Statistics for all values of \"$time\", summed by the store and verified here" \
  timecrypt query "$table" --stat count,sum,avg,stddev,min,max
if [ -n "$tag" ] && [ "$(timecrypt query "$table" --field="$field" --by="$tag" --format csv | wc -l)" -le 21 ]; then
  show "The same for each $tag" timecrypt query "$table" --field "$field" --stat count,avg,min,max --by "$tag"
fi
show "A plot" timecrypt query "$table" --field "$field" --plot

printf '\n==> What the store holds: no key, no value and no tag\n'
store <<SQL
SELECT time AS "window", left(stream::text, 8) || '...' AS stream,
       left(encode(c.$column, 'hex'), 24) || '...' AS chunk, '...' || right(d.$column::text, 24) AS digest
FROM $schema.chunks c JOIN $schema.digests d USING (time, stream, chain, seq) ORDER BY time LIMIT 5
SQL

sum="SELECT timecrypt.sum($column) AS total FROM $schema.digests"
printf '==> The store adds ciphertext in plain SQL, and only the key opens the sum\n'
echo "\$ psql --csv -c '$sum' | timecrypt decrypt"
store --csv -c "$sum" | timecrypt decrypt --stat count,sum,avg --format jsonl | cut -c 1-400

printf '\n==> The same answer in psql, through the gateway\n'
gateway -q -c 'SET client_min_messages = warning' -c "DROP FOREIGN TABLE IF EXISTS encrypted.$table CASCADE" \
  -c "IMPORT FOREIGN SCHEMA timecrypt LIMIT TO ($table) FROM SERVER store INTO encrypted"
select=$(gateway -At -v field="$field" -v table="$table" <<'SQL'
SELECT format('SELECT count(%1$I), sum(%1$I), avg(%1$I), stddev(%1$I), min(%1$I), max(%1$I) FROM %2$I', :'field'::name, :'table')
SQL
)
echo "\$ psql \"\$TIMECRYPT_GATEWAY\" -c '$select'"
gateway -c "$select"

# A resolution is made of whole windows.
window=$(store -At -v table="$table" <<<"SELECT window_seconds FROM timecrypt.catalog WHERE name = :'table'")
resolution=1d
if [ "$window" -gt 86400 ] || [ $((86400 % window)) != 0 ]; then resolution=${window}s; fi
policy=$(store -At -v table="$table" -v field="$field" -v resolution="$resolution" <<'SQL'
SELECT json_build_object('name', 'demo_doctor', 'table', :'table', 'fields', ARRAY[:'field'],
                         'resolution', :'resolution', 'stats', ARRAY['count', 'avg'])
SQL
)
doctor_home=$(mktemp -d)
trap 'rm -rf "$doctor_home"' EXIT
doctor() { TIMECRYPT_HOME=$doctor_home timecrypt "$@"; }
doctor_key=$(doctor keygen 2>/dev/null)
doctor trust "$(timecrypt whoami)"

printf '\n==> A view for a doctor, who has an identity of their own: only averages of "%s" per %s\n' "$field" "$resolution"
echo "\$ timecrypt view create - <<<'$policy'"
timecrypt view create - <<<"$policy"
echo "\$ timecrypt view grant demo_doctor ${doctor_key:0:24}..."
timecrypt view grant demo_doctor "$doctor_key"
echo "\$ timecrypt seal $table --idle"
timecrypt seal "$table" --idle
# A NaN or an infinity has no average for a reader without points, and the count is there all the same.
{ show "What the doctor can read" doctor query "$table" --every "$resolution" --stat count,avg ||
  doctor query "$table" --every "$resolution" --stat count; } 2>&1 | sed -n '1,12p; 13s/.*/.../p'

# Shows a command that must be refused as not granted.
refused() {
  local status=0
  show "$@" 2>&1 || status=$?
  [ "$status" = 4 ] || die "that should have ended with exit status 4, not $status"
}
refused "The doctor has no key for anything finer" doctor query "$table" --every 500ms
refused "Nor for the rows" doctor export "$table"

# shellcheck disable=SC2016
printf '\nThe store and the gateway are still up. Run `eval "$(make -s env)"` to use them, and `make down` to stop them.\n'
