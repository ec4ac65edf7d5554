"""The FreeNS API: connections, one call, the endpoints, writes. Asks the DNS nothing."""
