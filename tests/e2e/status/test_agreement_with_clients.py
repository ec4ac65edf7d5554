"""Compare `status` with the real clients when a certificate's files are damaged.

Most tests issue a certificate, damage its files in one way, and run both `status` and the client.
"""

import os

import pytest

from ...lab.daemons import Pebble
from ...lab.host import BIN, is_lego_5
from ...lab.lego_renew import configure, renew
from ...lab.lego_renew import status as lego_status
from ...lab.stored import by_hooks, by_lego_renew, by_plugin, follow, issue_once
from ...lab.world import ZONE
from ..damage import (
    CONF,
    both,
    cli_ini,
    edit,
    option,
    point_symlinks_at_other_archive,
    remove,
    replace_symlinks_with_files,
    setting,
    use_cloudflare,
    write,
)

ACCOUNT = "etc/accounts/*/*/*"


def windows_comment(root):
    (root / CONF).write_bytes("# стенд\n".encode("cp1251") + (root / CONF).read_bytes())


NO_ACCOUNT_LINE = edit(r"^account = .*", "")
# Each damage has the text that `status` must print, or None if certbot can still renew.
CERTBOT_DAMAGE = {
    "none": (both(), None),
    "plain files": (replace_symlinks_with_files, "is a regular file"),
    "key gone": (remove("etc/archive/lab/privkey1.pem"), "privkey.pem: No such file"),
    "link gone": (remove("etc/live/lab/fullchain.pem"), "fullchain.pem: No such file"),
    "archive gone": (remove("etc/archive"), "No such file"),
    "no chain line": (edit(r"^chain = .*", ""), "has no `chain = PATH` line"),
    "encoding": (windows_comment, "is not UTF-8"),
    "certificate": (write("etc/archive/lab/cert1.pem", "junk"), "not a PEM certificate"),
    "accounts gone": (remove("etc/accounts"), "ACME account is missing from"),
    "account key": (write(f"{ACCOUNT}/private_key.json", "{}"), "private_key.json is damaged"),
    "account meta": (remove(f"{ACCOUNT}/meta.json"), "meta.json: No such file"),
    "account unnamed": (NO_ACCOUNT_LINE, None),
    "seconds": (option("dns_freens_propagation_seconds = soon"), "must be a whole number"),
    "http-01": (option("pref_challs = http-01,"), "other than dns-01"),
    "credentials gone": (remove("freens.ini"), "freens.ini: No such file"),
    "cli.ini, harmless": (cli_ini("max-log-backups = 0"), None),
    "cli.ini, unknown": (cli_ini("no-such-flag = 1"), "does not accept"),
    "cli.ini, bad value": (
        cli_ini("key-type = ECDSA"),
        "letsencrypt/cli.ini, so it cannot renew any certificate. To see certbot's error",
    ),
    "cli.ini, server": (cli_ini(f"server = {Pebble.DIRECTORY}2"), "cli.ini changes the CA"),
    "cli.ini, staging": (cli_ini("staging = true"), "cli.ini changes the CA"),
    "cli.ini, webroot": (
        cli_ini("authenticator = webroot"),
        "cli.ini makes certbot use the webroot authenticator",
    ),
    "cli.ini, plugin flag": (
        cli_ini("webroot = true"),
        "cli.ini makes certbot use the webroot authenticator",
    ),
    "cli.ini, domains": (cli_ini(f"domains = {ZONE}"), None),
    "cli.ini, dry run": (cli_ini("dry-run = true"), "The option dry-run in"),
    "cli.ini, hook": (cli_ini("deploy-hook = /none"), "hook /none was not found"),
    "cli.ini, credentials": (cli_ini("dns-freens-credentials = /none"), "Cannot read /none"),
    "cli.ini, name": (cli_ini("cert-name = other"), "The option cert-name in"),
    "cli.ini, own name": (cli_ini("cert-name = lab"), None),
    "cli.ini, quiet": (cli_ini("quiet = true"), None),
    "cli.ini, key type": (
        both(option("reuse_key = True"), cli_ini("key-type = ecdsa")),
        "The option key-type in",
    ),
    "symlinks to another archive": (point_symlinks_at_other_archive, "do not point into"),
    "plugin gone": (use_cloudflare, "cannot load the plugin dns-cloudflare"),
    "cli.ini, overrides a bad path": (
        both(
            option("dns_freens_credentials = /none"),
            cli_ini("dns-freens-credentials = @/freens.ini"),
        ),
        None,
    ),
}
HOOK_DAMAGE = {
    "none": (both(), None),
    "program gone": (
        edit(r"^(manual_auth_hook = )", r"\1/none"),
        "was not found or is not executable",
    ),
    "cleanup gone": (
        edit(r"^(manual_cleanup_hook = )", r"\1/none"),
        "was not found or is not executable",
    ),
    "assignment": (edit(r"^(manual_auth_hook = )", r"\1A=b "), "starts with a variable assignment"),
    "variable": (edit(r"^(manual_auth_hook = )", r"\1$HOME"), "was not found or is not executable"),
    "no preference": (edit(r"^pref_challs.*", ""), "other than dns-01"),
}
ON_EACH_CERTBOT = (
    "none",
    "plain files",
    "account key",
    "cli.ini, hook",
    "cli.ini, harmless",
    "cli.ini, unknown",
)


def status(host, *flags):
    command = [BIN / "freens-acme", "status", "--certbot-dir=etc", "-q", *flags]
    return host.start(*command, env={"HOME": host.directory})


def compare(lab, host, damage, phrase):
    """Apply the damage, and check that `status` changes no file and predicts certbot's result."""
    first = host.certificate.read_bytes()
    damage(host.directory)
    before = {path: os.lstat(path).st_mtime_ns for path in host.directory.glob("etc/**/*")}
    if phrase:
        status(host).ends(1, phrase)
    else:
        assert status(host).ends(0) == ""
    assert {path: os.lstat(path).st_mtime_ns for path in host.directory.glob("etc/**/*")} == before
    lab.time_passes()
    renewal = host.renew(env={"HOME": host.directory})
    has_renewed = renewal.wait() == 0 and host.certificate.read_bytes() != first
    assert has_renewed == (phrase is None), renewal.output


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.on_each_certbot] if kind in ON_EACH_CERTBOT else [])
        for kind in CERTBOT_DAMAGE
    ],
)
def test_status_fails_exactly_when_certbot_plugin_cannot_renew(lab, host, kind):
    issue_once(lab, host, by_plugin)
    compare(lab, host, *CERTBOT_DAMAGE[kind])


@pytest.mark.parametrize("kind", HOOK_DAMAGE)
def test_status_fails_exactly_when_certbot_hooks_cannot_renew(lab, host, kind):
    issue_once(lab, host, by_hooks)
    compare(lab, host, *HOOK_DAMAGE[kind])


@pytest.mark.parametrize(
    ("damage", "code", "phrase"),
    [
        (option("renew_hook = /none --now"), 0, "deploy hook /none was not found"),
        (option("post_hook = no-such-program"), 0, "post hook no-such-program was not found"),
        (option("installer = gone"), 0, 'plugin "gone", which is not installed'),
        (option("autorenew = FALSE"), 0, "autorenew option is off"),
        (
            edit(r"\A", "renew_before_expiry = soon\n"),
            0,
            "Cannot interpret the value of renew_before_expiry",
        ),
        (write("etc/archive/lab/privkey1.pem", "junk"), 1, "Cannot load the certificate"),
        (write("etc/archive/lab/fullchain1.pem", ""), 1, "is empty"),
    ],
    ids=["deploy hook", "post hook", "installer", "autorenew", "window", "key", "fullchain"],
)
def test_status_reports_bad_hooks_options_and_key_files(lab, host, damage, code, phrase):
    issue_once(lab, host, by_plugin)
    option("pre_hook = true && cd /")(host.directory)
    damage(host.directory)
    assert "pre hook" not in status(host).ends(code, phrase)


LEGO_ACCOUNT = "lego/accounts/*/*"
LEGO_DAMAGE = {
    "none": (both(), None),
    "resource gone": (remove("lego/certificates/*.json"), None),
    "accounts gone": (remove("lego/accounts"), None),
    "issuance record gone": (remove("lego/lego-renew"), None),
    "issuance record damaged": (write("lego/lego-renew/*.json", "\0\0\0"), None),
    "account": (write(f"{LEGO_ACCOUNT}/account.json", "{"), "account.json is damaged"),
    "account key": (write(f"{LEGO_ACCOUNT}/**/*.key", "junk"), ".key is damaged"),
    "account key gone": (remove(f"{LEGO_ACCOUNT}/**/*.key"), "/lab@example.com is missing"),
    "lego gone": (setting("LEGO=/none"), "Cannot run /none"),
    "script gone": (setting("EXEC_PATH=/none"), "script /none was not found or is not executable"),
    "conf": (setting("LEGO_FLAGS=$UNSET"), "The shell cannot read"),
    "flag": (setting("LEGO_FLAGS=--no-such-flag"), "does not support the flag --no-such-flag"),
    "credentials gone": (remove("freens.ini"), "freens.ini: No such file"),
}


@pytest.mark.on_each_lego
@pytest.mark.parametrize("kind", LEGO_DAMAGE)
def test_status_fails_exactly_when_lego_renew_cannot_renew(lab, host, kind):
    damage, phrase = LEGO_DAMAGE[kind]
    if kind == "account key gone" and is_lego_5():
        pytest.skip("lego 5 registers another account by itself")
    issue_once(lab, host, by_lego_renew)
    configure(host, ZONE)
    first = host.lego_certificate.read_bytes()
    damage(host.directory)
    if phrase:
        lego_status(host, "-q").ends(1, phrase)
    else:
        assert lego_status(host, "-q").ends(0) == ""
    lab.time_passes()
    renewal = renew(host, "--force")
    has_renewed = renewal.wait() == 0 and host.lego_certificate.read_bytes() != first
    assert has_renewed == (phrase is None), renewal.output


@pytest.mark.parametrize(
    ("damage", "code", "phrase"),
    [
        (remove(f"lego/certificates/{ZONE}.key"), 1, "No such file"),
        (write(f"lego/certificates/{ZONE}.key", "junk"), 1, "Cannot load the certificate"),
        (
            write(f"lego/certificates/{ZONE}.crt", "junk"),
            1,
            "to reuse the key, and that certificate is missing or damaged",
        ),
        (write(f"{LEGO_ACCOUNT}/account.json", "{"), 1, "account.json is damaged"),
    ],
    ids=["key gone", "key", "certificate", "account"],
)
def test_suggested_command_repairs_damaged_lego_files(lab, host, damage, code, phrase):
    issue_once(lab, host, by_lego_renew)
    configure(host, ZONE, "LEGO_FLAGS=--reuse-key")
    damage(host.directory)
    output = lego_status(host, "-q").ends(code, phrase)
    lab.time_passes()
    follow(host, output)
    assert lego_status(host, "-q").ends(0) == ""
