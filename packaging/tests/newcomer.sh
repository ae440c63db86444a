#!/usr/bin/env bash
# From the URL of a plain PostgreSQL to a verified answer in SQL, by the steps of the manual.

# shellcheck source=packaging/tests/common.sh
. /tests/common.sh

start_store 5440
useradd --create-home newcomer
SECONDS=0
answer=$(runuser --login newcomer -c "set -e; export TIMECRYPT_STORE=$STORE
  timecrypt store init --keygen >&2
  printf 'time,host,usage\n2025-03-01T08:00Z,a,10\n2025-03-01T08:01Z,a,30\n' | timecrypt import cpu - --tag host
  psql -At \"\$(timecrypt gateway --detach)\" -c 'SELECT host, avg(usage) FROM cpu GROUP BY host'")
same "the gateway's answer" "$answer" "a|20"
step "a newcomer has a verified answer"

# The static command reads the same, over TLS and by a host's name.
static=(as newcomer /opt/timecrypt-*/bin/timecrypt --store "${STORE/127.0.0.1/localhost}?sslmode=require")
same "the static command's answer" "$("${static[@]}" query cpu --stat sum --format csv | tail -n 1)" 40
as newcomer timecrypt status
as newcomer timecrypt gateway --stop
