"""Reading and checking certbot's configuration directory for `status`. Start at `reader.py`.

This package does not import certbot, so that an upgrade that breaks certbot cannot break `status`.
"""
