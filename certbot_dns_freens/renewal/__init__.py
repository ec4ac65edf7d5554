"""What certbot and lego keep on this host, read without running either."""
