#!/usr/bin/env bash
# Installs what the other tests use beside the product, and has systemd check the unit.

# shellcheck source=packaging/tests/common.sh
. /tests/common.sh

install_packages iproute2 procps curl jq haproxy prometheus systemd
systemd-analyze verify --man=no timecrypt-gateway.service
systemd-analyze security --offline=true --threshold=20 /usr/lib/systemd/system/timecrypt-gateway.service | tail -n 1
promtool check rules /usr/share/doc/timecrypt/contrib/prometheus/alerts.yml
