"""The relay: a server that lets other machines answer dns-01 challenges without the API key.

A FreeNS API key controls the whole account, so only the relay has the key. Each machine that uses
the relay is called a host. A host authenticates with its own secret, and may change only the
challenge records of the domain names that the user has granted to it.

`web` and `rfc2136` parse the protocols, `decision` decides what a host may do, and `relay` makes
the changes through the FreeNS API.
"""
