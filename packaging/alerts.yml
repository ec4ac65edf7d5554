# Prometheus rules for the metrics of `freens-acme status --prometheus`.
groups:
  - name: freens
    rules:
      - alert: CertificateWillNotRenew
        expr: freens_status_ok == 0
        for: 2h
        annotations:
          summary: Run `freens-acme status` on {{ $labels.instance }} for the cause and the remedy.
      - alert: CertificateStatusIsStale
        expr: time() - freens_status_timestamp_seconds > 2 * 86400
        annotations:
          summary: "`freens-acme status` has stopped running on {{ $labels.instance }}."
