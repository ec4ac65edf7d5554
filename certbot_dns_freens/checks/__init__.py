"""What `check` and `status` find out: of a domain, of a stored certificate, and of a server."""
