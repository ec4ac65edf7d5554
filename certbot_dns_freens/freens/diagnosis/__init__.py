"""Facts in, findings with remedies out. No network."""
