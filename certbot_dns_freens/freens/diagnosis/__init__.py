"""Turn DNS and API results into messages that explain a problem and how to fix it.

Nothing in this package uses the network.
"""
