"""Read and check certbot's configuration directory. The entry point is in `reader.py`.

This package does not import certbot, so that the `status` command still works when an upgrade has
broken certbot.
"""
