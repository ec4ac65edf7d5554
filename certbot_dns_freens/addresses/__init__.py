"""What `set` and `unset` do: make a plan, and then apply it."""
