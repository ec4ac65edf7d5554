"""The checks behind `freens-acme status`. Start at `report.py`.

`status` works in two stages. First, the readers (`certbot/`, `lego.py` and `endpoints.py`) return
an immutable `CertificateDescription` for each certificate that they find. Then the checks
(`renewal_checks.py` and `local_ports.py`) take those descriptions and return findings.
"""
