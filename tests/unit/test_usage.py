"""Tests for --help, --version and usage errors. No API key is set, so no API call can be made."""

import subprocess

import pytest

from certbot_dns_freens import __version__

from ..lab.host import BIN


@pytest.mark.parametrize(
    ("line", "status", "phrase"),
    [
        ("lego-freens --version", 0, f"lego-freens {__version__}"),
        ("python -m lego_exec --help", 0, "LEGO_DISABLE_CNAME_SUPPORT"),
        ("lego-freens", 2, "usage:"),
        ("lego-freens timeout", 2, "usage:"),
        ("lego-freens present a.example.com", 2, "usage:"),
        ("lego-freens present -- a.example.com token", 2, "usage:"),
        ("lego-freens present a.example.com -h", 1, "No FreeNS API key"),
        ("lego-renew --help", 0, "--force"),
        ("lego-renew --now", 2, "usage:"),
        ("lego-renew /none", 1, "Cannot read /none"),
        ("freens-acme status --json --prometheus", 2, "not allowed with"),
        ("freens-acme --version", 0, f"freens-acme {__version__}"),
        ("freens-acme --help", 0, "certbot-hook"),
        ("freens-acme --help", 0, "examples:\n  freens-acme check example.com"),
        ("freens-acme", 2, "usage:"),
        ("freens-acme check", 2, "NAME"),
        ("freens-acme check https://example.com", 2, "is not a domain name"),
        ("freens-acme check a.*.example.com", 2, "is not a domain name"),
        (f"freens-acme check {'a' * 60}.{'a' * 60}.{'a' * 60}.{'a' * 60}.com", 2, "not a domain"),
        ("freens-acme sweep --grace -1", 2, "whole number"),
        ("freens-acme sweep --del", 2, "unrecognized"),
        ("freens-acme --credentials /none sweep", 1, "Cannot read /none"),
        ("freens-acme sweep --credentials /none", 1, "Cannot read /none"),
        ("freens-acme certbot-hook auth", 2, "--manual-auth-hook"),
    ],
    ids=lambda value: str(value)[:45],
)
def test_command_line_gives_expected_exit_status_and_message(line, status, phrase):
    program, *arguments = line.split()
    no_key = {"FREENS_CREDENTIALS": "/dev/null"}  # Do not read the default credentials file.
    run = subprocess.run([BIN / program, *arguments], env=no_key, capture_output=True, text=True)
    assert run.returncode == status
    assert phrase in (run.stderr if status else run.stdout)
    assert "Traceback" not in run.stderr
