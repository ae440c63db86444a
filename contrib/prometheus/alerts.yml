# Alerts for the metrics of `timecrypt gateway --metrics`, scraped as the job "timecrypt".
groups:
  - name: timecrypt
    rules:
      - alert: TimecryptVerificationFailed
        expr: timecrypt_problems{kind="unverified"} > 0
        labels: {severity: critical}
        annotations:
          summary: 'The store gave an answer that did not verify, for table "{{ $labels.table }}".'
          action: Run timecrypt audit on the table. It lists the damage, or finds none and clears this.
      - alert: TimecryptGatewayDown
        expr: up{job="timecrypt"} == 0 or timecrypt_gateway_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The gateway {{ $labels.instance }} is down.
          action: Read its log, and start it again.
      - alert: TimecryptStoreDown
        expr: timecrypt_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store does not answer {{ $labels.instance }}.
          action: Run timecrypt status for the reason.
      - alert: TimecryptCertificateEnds
        expr: timecrypt_problems{kind=~"certificate|tls"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A certificate on {{ $labels.instance }} has missed its renewal.
          action: Run timecrypt status to see which.
      - alert: TimecryptNeedsAttention
        expr: timecrypt_problems{kind!~"unverified|unreachable|certificate|tls"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'A problem of the kind {{ $labels.kind }} lasts on {{ $labels.instance }}.'
          action: Run timecrypt status, which says what to do.
      # Only for a table that had a fresh row in the last day, so an archive stays quiet.
      - alert: TimecryptFeedStopped
        expr: >-
          timecrypt_status_timestamp_seconds - on (job, instance) group_right timecrypt_newest_row_timestamp_seconds > 3600
          and changes(timecrypt_newest_row_timestamp_seconds[1d]) > 48
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Table "{{ $labels.table }}" has had no new row for an hour.'
          action: Look at its feed. If that writes, the store shows an old state.
      - alert: TimecryptStatusStale
        expr: time() - timecrypt_status_timestamp_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: The metrics of {{ $labels.instance }} are ten minutes old.
          action: Run timecrypt status to see what it waits for.
