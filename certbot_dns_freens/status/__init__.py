"""The checks behind `freens-acme status`. The entry point is in `report.py`.

The command works in two stages:

1. `certbot/`, `lego.py` and `endpoints.py` find certificates, and return an immutable
   `CertificateDescription` for each certificate.
2. `renewal_checks.py` and `local_ports.py` check those descriptions, and return findings. A finding
   is the result of one check, such as a warning or a failure.
"""
