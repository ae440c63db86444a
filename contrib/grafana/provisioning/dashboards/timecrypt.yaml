apiVersion: 1

providers:
  - name: Timecrypt
    type: file
    options:
      path: $TIMECRYPT_DASHBOARDS
