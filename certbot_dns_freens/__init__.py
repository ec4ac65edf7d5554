"""FreeNS dns-01 authenticator. The library's interface is `certbot_dns_freens.freens`."""

__version__ = "0.8.0"
