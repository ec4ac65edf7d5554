"""The checks of a domain's DNS set-up that `freens-acme check` and `freens-acme status` run."""
