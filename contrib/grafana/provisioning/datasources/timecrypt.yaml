apiVersion: 1

datasources:
  - name: Timecrypt
    uid: timecrypt
    type: postgres
    url: $TIMECRYPT_GATEWAY_ADDRESS
    user: reader
    secureJsonData:
      password: $TIMECRYPT_READER_PASSWORD
    jsonData:
      database: timecrypt
      # For a gateway on loopback. One with --listen needs verify-full.
      sslmode: disable
      postgresVersion: 1500
      timescaledb: true
      timeInterval: 10s
