# Prometheus alerting rules for the metrics of `freens-acme status` and `freens-acme grants`.
groups:
  - name: freens
    rules:
      - alert: CertificateWillNotRenew
        expr: freens_findings{severity="failure", step!~"served|reload"} > 0
        for: 2h
        labels:
          severity: critical
        annotations:
          summary: >-
            The certificate check on {{ $labels.instance }} failed, so a certificate may not be renewed in time.
            Run `freens-acme status` on that host to see the cause and how to fix it.
      - alert: FreshCertificateIsNotServed
        expr: freens_findings{severity="failure", step=~"served|reload"} > 0
        for: 2h
        labels:
          severity: critical
        annotations:
          summary: >-
            A service checked by {{ $labels.instance }} failed to reload, or is not serving a current certificate.
            Run `freens-acme status` on that host to see the cause and how to fix it.
      - alert: CertificateNeedsAttention
        expr: freens_findings{severity="warning"} > 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: >-
            The certificate check on {{ $labels.instance }} reported a warning.
            Run `freens-acme status` on that host to see the cause and how to fix it.
      - alert: CertificateStatusIsStale
        expr: time() - freens_status_timestamp_seconds > 2 * 86400
        labels:
          severity: warning
        annotations:
          summary: >-
            The certificate metrics of {{ $labels.instance }} have not been updated for two days.
            Check the timer or cron job that runs `freens-acme status --prometheus`.
      - alert: RelayHostHasStoppedRenewing
        # Let's Encrypt certificates are valid for 90 days. That drops to 64 days for certificates
        # issued from 2027-02-10, and to 45 days from 2028-02-16. For each of these lifetimes, the
        # alert fires a few days after the renewal was due.
        expr: |
          time() - freens_relay_host_last_challenge_timestamp_seconds > 65 * 86400
          or time() - (freens_relay_host_last_challenge_timestamp_seconds >= 1802217600) > 46 * 86400
          or time() - (freens_relay_host_last_challenge_timestamp_seconds >= 1834272000) > 33 * 86400
        labels:
          severity: warning
        annotations:
          summary: >-
            The host {{ $labels.host }} is overdue to renew its certificate through the relay.
            Run `freens-acme grants` on {{ $labels.instance }} to see the host's last challenge.
      - alert: RelayMetricsAreStale
        expr: time() - freens_relay_timestamp_seconds > 2 * 86400
        labels:
          severity: warning
        annotations:
          summary: >-
            The relay metrics of {{ $labels.instance }} have not been updated for two days.
            Check the timer or cron job that runs `freens-acme grants --prometheus`.
