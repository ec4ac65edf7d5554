"""A small sealed internet in which the product runs on its default settings."""
