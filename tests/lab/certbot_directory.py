"""Write certbot's configuration directory without running certbot.

This lets a test choose a certificate's dates, for example to store one that has already expired.
"""

import functools
import json
import re
from urllib.parse import urlsplit

import josepy
from cryptography.hazmat.primitives.asymmetric import rsa

from . import pki
from .world import ZONE

ACCOUNT_URL = "https://acme-v02.api.letsencrypt.org/acme/acct/7"
SERVER = "https://acme-v02.api.letsencrypt.org/directory"


def add(host, name="site", names=(ZONE, f"*.{ZONE}"), days=(90, 80), options=None, top=""):
    """Store a certificate as certbot would, and return the path of its renewal configuration file.

    `days` is (lifetime, days until expiry). `options` is the text of the [renewalparams] section,
    and `top` is extra text for the start of the file. A second call with the same `name` stores a
    new version of the certificate, as a renewal does.
    """
    etc = host.directory / "etc"
    archive, live = etc / "archive" / name, etc / "live" / name
    for directory in (archive, live, etc / "renewal"):
        directory.mkdir(parents=True, exist_ok=True)
    version = len(list(archive.glob("cert*"))) + 1
    chain, both = (path.read_text() for path in pki.write_certificates(live, names, *days))
    certificate, mark, key = both.partition("-----BEGIN PRIVATE")
    files = {"cert": certificate, "privkey": mark + key, "chain": chain}
    files["fullchain"] = certificate + chain
    for kind, text in files.items():
        (archive / f"{kind}{version}.pem").write_text(text)
        (live / f"{kind}.pem").unlink(missing_ok=True)
        (live / f"{kind}.pem").symlink_to(f"../../archive/{name}/{kind}{version}.pem")
        top += f'\n{kind} = "{live}/{kind}.pem"'
    options = options or f"authenticator = dns-freens\ndns_freens_credentials = {host.credentials}"
    server = re.search(r"server = (\S+)", options)
    _add_account(etc, server[1] if server else SERVER)
    path = etc / f"renewal/{name}.conf"
    path.write_text(f"{top}\n[renewalparams]\naccount = one\npref_challs = dns-01,\n{options}\n")
    return path


def _add_account(etc, server):
    directory = etc / "accounts" / "".join(urlsplit(server)[1:3]) / "one"
    directory.mkdir(parents=True, exist_ok=True)
    meta = {"creation_dt": "2026-01-01T00:00:00Z", "creation_host": "lab"}
    (directory / "meta.json").write_text(json.dumps(meta))
    (directory / "regr.json").write_text(json.dumps({"body": {}, "uri": ACCOUNT_URL}))
    (directory / "private_key.json").write_text(_account_key())


@functools.cache
def _account_key():
    return josepy.JWKRSA(key=rsa.generate_private_key(65537, 2048)).json_dumps()
