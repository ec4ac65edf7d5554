# Prometheus rules for the metrics of `freens-acme status` and `freens-acme grants`.
groups:
  - name: freens
    rules:
      - alert: CertificateWillNotRenew
        expr: freens_findings{severity="failure", step!~"served|reload"} > 0
        for: 2h
        labels:
          severity: critical
        annotations:
          summary: Run `freens-acme status` on {{ $labels.instance }} for the cause and the remedy.
      - alert: FreshCertificateIsNotServed
        expr: freens_findings{severity="failure", step=~"served|reload"} > 0
        for: 2h
        labels:
          severity: critical
        annotations:
          summary: Run `freens-acme status` on {{ $labels.instance }} for the cause and the remedy.
      - alert: CertificateNeedsAttention
        expr: freens_findings{severity="warning"} > 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: Run `freens-acme status` on {{ $labels.instance }} for the cause and the remedy.
      - alert: CertificateStatusIsStale
        expr: time() - freens_status_timestamp_seconds > 2 * 86400
        labels:
          severity: warning
        annotations:
          summary: "`freens-acme status` has stopped running on {{ $labels.instance }}."
      - alert: RelayHostHasStoppedRenewing
        # Let's Encrypt's certificates last 90 days, 64 if issued from 2027-02-10, and 45 from
        # 2028-02-16. Each limit is a few days after renewal is due.
        expr: |
          time() - freens_relay_host_last_challenge_timestamp_seconds > 65 * 86400
          or time() - (freens_relay_host_last_challenge_timestamp_seconds >= 1802217600) > 46 * 86400
          or time() - (freens_relay_host_last_challenge_timestamp_seconds >= 1834272000) > 33 * 86400
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host }} is not renewing. Run `freens-acme grants` on {{ $labels.instance }}."
      - alert: RelayMetricsAreStale
        expr: time() - freens_relay_timestamp_seconds > 2 * 86400
        labels:
          severity: warning
        annotations:
          summary: "`freens-acme grants` has stopped running on {{ $labels.instance }}."
