"""Checks a domain's DNS set-up, for the commands `freens-acme check` and `freens-acme status`."""
