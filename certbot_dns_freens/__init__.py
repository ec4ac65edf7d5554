"""A certbot authenticator and related tools for dns-01 challenges at the FreeNS DNS host.

To use this package from your own Python code, import `certbot_dns_freens.freens`.
"""

__version__ = "0.8.0"
