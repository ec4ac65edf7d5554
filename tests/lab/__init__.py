"""The lab: an isolated test network with its own DNS servers, ACME CA and fake FreeNS API.

The lab uses the real host names, such as freens.ru, so the programs under test run with their
default settings. It runs inside `tests/lab/seal`, where no traffic can leave the machine.
"""
