"""The FreeNS API: one call, the endpoints, listings. Asks the DNS nothing."""
