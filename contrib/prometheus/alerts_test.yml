# For `promtool test rules`. Each alert is quiet at the first time, and fires at the second.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'timecrypt_problems{kind="unverified",table="t"}', values: _ _ 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: TimecryptVerificationFailed}
      - eval_time: 2m
        alertname: TimecryptVerificationFailed
        exp_alerts:
          - exp_labels: {severity: critical, kind: unverified, table: t}
            exp_annotations:
              summary: 'The store gave an answer that did not verify, for table "t".'
              action: Run timecrypt audit on the table. It lists the damage, or finds none and clears this.
  - interval: 1m
    input_series:
      - {series: 'up{job="timecrypt",instance="a"}', values: 1 0 0}
    alert_rule_test:
      - {eval_time: 1m, alertname: TimecryptGatewayDown}
      - eval_time: 2m
        alertname: TimecryptGatewayDown
        exp_alerts:
          - exp_labels: {severity: critical, job: timecrypt, instance: a}
            exp_annotations:
              summary: The gateway a is down.
              action: Read its log, and start it again.
  - interval: 1m
    input_series:
      - {series: 'timecrypt_store_up{instance="a"}', values: 1 0 0 0}
    alert_rule_test:
      - {eval_time: 2m, alertname: TimecryptStoreDown}
      - eval_time: 3m
        alertname: TimecryptStoreDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The store does not answer a.
              action: Run timecrypt status for the reason.
  - interval: 1m
    input_series:
      - {series: 'timecrypt_problems{kind="tls",instance="a"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: TimecryptCertificateEnds}
      - eval_time: 5m
        alertname: TimecryptCertificateEnds
        exp_alerts:
          - exp_labels: {severity: warning, kind: tls, instance: a}
            exp_annotations:
              summary: A certificate on a has missed its renewal.
              action: Run timecrypt status to see which.
  - interval: 1m
    input_series:
      - {series: 'timecrypt_problems{kind="unaudited",instance="a"}', values: 1x20}
      - {series: 'timecrypt_problems{kind="tls",instance="a"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: TimecryptNeedsAttention}
      - eval_time: 15m
        alertname: TimecryptNeedsAttention
        exp_alerts:
          - exp_labels: {severity: warning, kind: unaudited, instance: a}
            exp_annotations:
              summary: A problem of the kind unaudited lasts on a.
              action: Run timecrypt status, which says what to do.
  - interval: 1m
    input_series:
      - {series: 'timecrypt_status_timestamp_seconds', values: 0+60x200}
      - {series: 'timecrypt_newest_row_timestamp_seconds{table="live"}', values: 0+60x100 6000x100}
      - {series: 'timecrypt_newest_row_timestamp_seconds{table="archive"}', values: 0x200}
    alert_rule_test:
      - {eval_time: 160m, alertname: TimecryptFeedStopped}
      - eval_time: 170m
        alertname: TimecryptFeedStopped
        exp_alerts:
          - exp_labels: {severity: warning, table: live}
            exp_annotations:
              summary: 'Table "live" has had no new row for an hour.'
              action: Look at its feed. If that writes, the store shows an old state.
  - interval: 1m
    input_series:
      - {series: 'timecrypt_status_timestamp_seconds{instance="a"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: TimecryptStatusStale}
      - eval_time: 11m
        alertname: TimecryptStatusStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The metrics of a are ten minutes old.
              action: Run timecrypt status to see what it waits for.
