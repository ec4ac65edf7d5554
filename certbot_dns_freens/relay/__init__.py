"""The relay: a server that lets other machines answer dns-01 challenges without the API key.

A FreeNS API key controls the whole account, so only the relay has the key. Each client of the relay
authenticates with its own secret. The user grants each client a list of domains, and the client can
change only the challenge records of those domains.

In commands, messages and variable names, a relay client is called a "host".

The main modules are:

- `web.py` and `rfc2136.py`, which parse HTTP requests and DNS updates.
- `decision.py`, which decides what a client may do.
- `relay.py`, which makes the changes through the FreeNS API.
"""
