"""DNS set-up checks for the commands `freens-acme check` and `freens-acme status`."""
