"""What certbot and lego keep on this host, and what is served from it."""
