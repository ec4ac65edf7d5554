"""`freens-acme status`: the checks of stored and served certificates."""
