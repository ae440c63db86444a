#!/usr/bin/env bash
# Two gateways behind a balancer serve a feed and a dashboard, while a gateway is killed, the store restarts, a
# certificate runs towards its end and a row is tampered with. Then one of them is rebuilt.

# shellcheck source=packaging/tests/common.sh
. /tests/common.sh

CONTRIB=/usr/share/doc/timecrypt/contrib
HOME_IN=.local/share/timecrypt
# The package's user runs the first gateway. Each has an address that is not loopback's.
declare -A ADDRESS=([timecrypt]=192.0.2.1 [second]=192.0.2.2)
read -ra UNIT < <(sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/timecrypt-gateway.service)
trap '[ $? = 0 ] || tail -n 25 /tmp/*.gateway /tmp/feed.log' EXIT

folder() { echo "$(getent passwd "$1" | cut -d: -f6)/$HOME_IN"; }
sql() { psql -XAtq -v ON_ERROR_STOP=1 "$1" -c "$2"; }
admin() { sql "$(as "$1" timecrypt gateway --url postgres)" "$2"; }
status() { { as "$1" timecrypt status --format json 2>/dev/null || true; } | jq -e "$2"; }
exits() { local code=0; as "$1" timecrypt status >/dev/null 2>&1 || code=$?; [ $code = "$2" ]; }
metrics() { curl --silent --fail "http://${ADDRESS[$1]}:9432/metrics"; }
metric() { metrics "$1" | awk -v name="timecrypt_$2" '$1 == name { print $2 }'; }
metric_is() { [ "$(metric "$1" "$2")" = "$3" ]; }
above() { [ "$(metric "$1" "$2")" -gt "$3" ]; }

# Starts a gateway as the unit does. Further arguments are its flags.
start() {
  as "$1" "${UNIT[@]}" "${@:2}" >>"/tmp/$1.gateway" 2>&1 &
  disown
  eventually metric_is "$1" gateway_up 1
}

# Sets a gateway up from an identity and the store alone.
start_new() {
  install -d -m 700 -o "$1" "$(folder "$1")"{,/gateway}
  printf '%s\n' "store = '$STORE'" "listen = '${ADDRESS[$1]}'" "port = $2" "names = ['gateways.test']" "interval = '1s'" \
    "metrics = '${ADDRESS[$1]}:9432'" '[postgresql]' '"timecrypt.maintenance_interval" = 2' '"timecrypt.audit_interval" = 5' |
    as "$1" tee "$(folder "$1")/gateway/gateway.toml" >/dev/null
  start "$1"
}

copy_identity() { as second mkdir -p "$(folder second)" && install -m 600 -o second "$(folder timecrypt)/identity" "$(folder second)"; }

# A URL of `user add`, for a client that goes through the balancer.
balanced() { echo "${1%@*}@gateways.test:5432/timecrypt?sslmode=verify-full&sslrootcert=/tmp/root.crt"; }

set_maintenance() {
  for gateway in timecrypt second; do
    admin $gateway "ALTER SYSTEM SET timecrypt.maintenance_interval = $1"
    admin $gateway 'SELECT pg_reload_conf()' >/dev/null
  done
}

start_store 5441 --pgoption shared_preload_libraries=timescaledb --pgoption max_locks_per_transaction=512
as postgres timecrypt store init --store 'host=/run/postgresql port=5441 dbname=metrics'
for address in "${ADDRESS[@]}"; do ip address add "$address/32" dev lo; done
echo '192.0.2.1 gateways.test' >>/etc/hosts
useradd --system --create-home second
as timecrypt timecrypt keygen >/dev/null 2>&1
start_new timecrypt 7432
OWNER=$(as timecrypt timecrypt gateway --url)
sql "$OWNER" "CREATE TABLE pulse (time timestamptz, patient text, bpm int, note text DEFAULT 'none', PRIMARY KEY (patient, time));
  INSERT INTO pulse SELECT '2025-01-01Z'::timestamptz + n * interval '1 min', 'p-' || who, 60 + n % 7
  FROM generate_series(0, 599) n, unnest('{ada,bob}'::text[]) who;
  CREATE TABLE payroll (time timestamptz, cents int); INSERT INTO payroll VALUES (now(), 1);
  CREATE VIEW hourly AS SELECT time_bucket('1h', time), avg(bpm) FROM pulse GROUP BY 1"
as timecrypt timecrypt view create - --store "$STORE" <<<'{"name": "ada", "table": "pulse", "where": {"patient": ["p-ada"]}, "fields": ["bpm"]}'
FEED=$(balanced "$(as timecrypt timecrypt gateway user add feed --write pulse --lifetime 60s)")
DASHBOARD=$(balanced "$(as timecrypt timecrypt gateway user add dashboard --view ada)")
cp "$(folder timecrypt)/gateway/tls/root.crt" /tmp
copy_identity
start_new second 7433
FIRST=192.0.2.1:7432 SECOND=192.0.2.2:7433 PORT=5432 haproxy -D -f $CONTRIB/haproxy.cfg
step "two gateways serve behind a balancer"

# Each row is sent until it is acknowledged, and then noted in plaintext.
feed() {
  local n row
  for ((n = 0; ; n++)); do
    [ ! -e /tmp/stop ] || return 0
    row="$(date -u +%FT%T.%6N)|p-ada|$((100 + n % 83))"
    until sql "$FEED" "INSERT INTO pulse (time, patient, bpm) VALUES ('${row//|/\', \'}') ON CONFLICT DO NOTHING"; do sleep 0.2; done
    echo "$row" >>/tmp/acknowledged
  done
}
# Any answer that it gets must be the right one.
dashboard() {
  local answer
  until [ -e /tmp/stop ]; do
    if answer=$(sql "$DASHBOARD" "SELECT count(*), sum(bpm) FROM pulse WHERE time < '2025-01-02Z'"); then echo "$answer"; fi
    sleep 0.3
  done >>/tmp/shown
}
touch /tmp/acknowledged
feed 2>/tmp/feed.log &
clients=($!)
dashboard 2>/dev/null &
clients+=($!)
has_fed() { [ "$(wc -l </tmp/acknowledged)" -ge "$1" ]; }
feeds_on() { eventually has_fed $(($(wc -l </tmp/acknowledged) + 15)); }
feeds_on

for gateway in 192.0.2.1:7432 192.0.2.2:7433; do
  direct=${DASHBOARD/gateways.test:5432/$gateway}
  same "the dashboard's patients" "$(sql "$direct" 'SELECT DISTINCT patient FROM pulse')" p-ada
  same "its tables" "$(sql "$direct" "SELECT string_agg(table_name || '.' || column_name, ' ' ORDER BY ordinal_position)
    FROM information_schema.columns WHERE table_schema IN ('dashboard', 'feed', 'encrypted')")" "pulse.time pulse.patient pulse.bpm"
  refused 'permission denied' sql "$direct" 'TABLE encrypted.payroll'
  refused 'permission denied' sql "$direct" 'TABLE feed.pulse'
  refused 'only for reading' sql "$direct" 'DELETE FROM pulse'
  refused 'no encryption' sql "${direct%\?*}?sslmode=disable" 'SELECT 1'
  refused 'password authentication failed' sql "${direct/@/0@}" 'SELECT 1'
done
refused 'no encryption' sql "${OWNER%\?*}?sslmode=disable" 'SELECT 1'
refused 'rejects connection' sql "$(balanced "$(as timecrypt timecrypt gateway --url postgres)")" 'SELECT 1'
eventually exits timecrypt 0
status timecrypt '.tables[] | select(.name == "pulse") | .newest_row > "2026" and .last_audit != null' >/dev/null
metrics timecrypt | promtool check metrics
step "each role sees its own, and only over TLS"

SECOND_OWNER=$(as second timecrypt gateway --url)
sql "$OWNER" 'GRANT SELECT, INSERT ON payroll TO feed'
sql "$SECOND_OWNER" 'REVOKE SELECT ON payroll FROM feed'
sql "$OWNER" "COMMENT ON TABLE payroll IS 'cents'"
for gateway in "$OWNER" "$SECOND_OWNER"; do
  sql "$gateway" "ALTER TABLE payroll ALTER cents SET DEFAULT 0"
  same "the changes" "$(sql "$gateway" "SELECT has_table_privilege('feed', 'payroll', 'SELECT'),
    has_table_privilege('feed', 'payroll', 'INSERT'), obj_description('payroll'::regclass)")" 'f|t|cents'
done
step "a table was changed on both gateways"

started=$(metric timecrypt gateway_start_time_seconds)
pkill -KILL --uid timecrypt
eventually status timecrypt '.gateway.state == "died" and any(.problems[]; .kind == "gateway")'
exits timecrypt 1 || fail "the status of a dead gateway is not 1"
if metrics timecrypt; then fail "a dead gateway has metrics"; fi
feeds_on
start timecrypt
eventually above timecrypt gateway_start_time_seconds "$started"
eventually exits timecrypt 0
step "a gateway was killed"

pg_ctlcluster "$MAJOR" store5441 stop --mode immediate
for gateway in timecrypt second; do
  eventually metric_is $gateway store_up 0
  eventually status $gateway '.store.reachable == false and any(.problems[]; .kind == "unreachable")'
  same "the view" "$(admin $gateway "SELECT bool_or(reachable) FROM timecrypt.status")" f
done
pg_ctlcluster "$MAJOR" store5441 start
eventually metric_is timecrypt store_up 1
feeds_on
step "the store was restarted"

ends=$(metric timecrypt 'certificate_expiry_timestamp_seconds{table="pulse"}')
eventually above timecrypt 'certificate_expiry_timestamp_seconds{table="pulse"}' "$ends"
exits timecrypt 0 || fail "a certificate that is renewed in time is a problem"
set_maintenance 0
eventually metric_is timecrypt 'problems{kind="certificate",table="pulse"}' 1
status timecrypt 'any(.problems[]; .kind == "certificate" and .table == "pulse")' >/dev/null
set_maintenance 2
eventually exits timecrypt 0
feeds_on
step "a certificate was renewed, and ran towards its end without the worker"

# Nobody reads this row's chunk, so only the audit can find that it has changed.
flip="UPDATE tc_pulse.chunks SET bpm = set_byte(bpm, 20, get_byte(bpm, 20) # 1) WHERE time = '2025-01-01 03:00Z'"
sql "$STORE" "$flip"
for gateway in timecrypt second; do
  eventually above $gateway 'failed_verifications_total{table="pulse"}' 1
  status $gateway 'any(.problems[]; .kind == "unverified" and .table == "pulse")' >/dev/null
  exits $gateway 3 || fail "the status after tampering is not 3"
done
refused 'did not verify' sql "$DASHBOARD" "SELECT time, bpm FROM pulse WHERE time < '2025-01-02Z'"
for gateway in timecrypt second; do
  same "the lines in the log" "$(grep -c -e 'did not verify' -e TC001 /tmp/$gateway.gateway)" 1
  grep -q 'timecrypt audit' /tmp/$gateway.gateway || fail "the log does not say what to do"
  if { metrics $gateway; status $gateway .; cat /tmp/$gateway.gateway; } | grep -e p-ada -e p-bob; then fail "a tag is shown"; fi
done
sql "$STORE" "$flip"
for gateway in timecrypt second; do
  exits $gateway 3 || fail "a failure went away unseen"
  as $gateway timecrypt audit pulse --store "$STORE" >/dev/null
  eventually metric_is $gateway needs_attention 0
done
step "a row was tampered with"

pkill -KILL --uid second
eventually status second '.gateway.state == "died"'
rm -r "$(folder second)"
copy_identity
start_new second 7433
rebuilt=$(as second timecrypt gateway --url)
definitions="SELECT pg_get_constraintdef(oid), pg_get_viewdef('hourly'), (SELECT count(*) FROM pg_attrdef WHERE adrelid = conrelid)
  FROM pg_constraint WHERE conrelid = 'pulse'::regclass AND contype = 'p'"
same "the rebuilt definitions" "$(sql "$rebuilt" "$definitions")" "$(sql "$OWNER" "$definitions")"
same "its dashboard" "$(sql "${DASHBOARD/gateways.test:5432/192.0.2.2:7433}" 'SELECT DISTINCT patient FROM pulse')" p-ada
feeds_on
step "a gateway was rebuilt"

touch /tmp/stop
wait "${clients[@]}"
sql "$rebuilt" "SELECT to_char(time, 'YYYY-MM-DD\"T\"HH24:MI:SS.US'), patient, bpm FROM pulse WHERE time > '2025-01-02Z' ORDER BY time" |
  diff - /tmp/acknowledged || fail "the feed has lost or doubled rows"
same "the dashboard's answers" "$(sort -u /tmp/shown)" "$(sql "$STORE" 'SELECT count(*), sum(60 + n % 7) FROM generate_series(0, 599) n')"
step "the feed's $(wc -l </tmp/acknowledged) rows are there once each, and the dashboard's $(wc -l </tmp/shown) answers were right"

as second timecrypt gateway user remove dashboard
is_gone() { ! sql "${DASHBOARD/gateways.test:5432/192.0.2.1:7432}" 'SELECT 1'; }
eventually is_gone
as timecrypt timecrypt gateway user list
as timecrypt timecrypt status
