"""The public DNS: one question, the walk, the wait. Knows no key."""
