"""Whatever is damaged, the certificate is either renewed, or reported well before it expires."""

import shutil

import pytest

from ...lab.certbot_directory import add
from ...lab.host import BIN
from ...lab.lego_renew import age, configure, export_pfx, file, renew
from ...lab.stored import (
    age_certbot_certificate,
    by_lego_renew,
    from_lets_encrypt,
    install_certbot,
    issue_once,
)
from ...lab.world import ZONE
from ..damage import (
    CONF,
    both,
    cli_ini,
    edit,
    option,
    point_symlinks_at_other_archive,
    remove,
    setting,
    use_cloudflare,
    write,
)

DAYS_LEFT = 18.5  # just over a fifth of the 90-day lifetime
RENEWED = None


def in_host_directory(damage):
    return lambda lab, host: damage(host.directory)


def lose_the_renewal_file(lab, host):
    add(host, "other", [f"other.{ZONE}"])
    remove(CONF)(host.directory)


def take_the_ca_down(lab, host):
    lab.registrar["example.net."].remove(f"ca A {lab.ca.address}")
    lab.publish()


def refuse_writes(lab, host):
    lab.api.fail("POST", 400)


def revoke_the_key(lab, host):
    lab.api.key = "another"


def forbid_the_ca(lab, host):
    lab.account.add(ZONE, '@ CAA 0 issue "other.test"')
    lab.api.fail("POST", 400)  # Pebble does not check CAA records, so make the renewal fail.
    lab.publish()


def run_renewal_and_daily_check(host, renewal, *places, env=None):
    """Run the renewal and the daily check. Return their combined output, on one line."""
    renewal.wait()
    check = host.start(BIN / "freens-acme", "status", "-q", *places, env=env)
    check.wait()
    return " ".join(f"{renewal.output} {check.output}".split())


CERTBOT_ROWS = {
    "healthy": (in_host_directory(both()), RENEWED),
    "CA down": (take_the_ca_down, "ca.example.net"),
    "writes refused": (refuse_writes, "HTTP 400"),
    "key revoked": (revoke_the_key, "rejected the API key"),
    "CAA": (forbid_the_ca, "does not let letsencrypt.org"),
    "renewal file lost": (
        lose_the_renewal_file,
        "live/lab is overdue for renewal. certbot will not renew this certificate, because it has "
        "no renewal configuration file",
    ),
    "renewal directory lost": (
        in_host_directory(remove("etc/renewal")),
        "has no renewal configuration file",
    ),
    "renewal file empty": (in_host_directory(write(CONF, "")), "has no authenticator option"),
    "symlinks to another archive": (
        in_host_directory(point_symlinks_at_other_archive),
        "do not point into",
    ),
    "snap": (lambda lab, host: install_certbot(host, is_snap=True), "cannot load the plugin"),
    "plugin gone": (in_host_directory(use_cloudflare), "cannot load the plugin dns-cloudflare"),
    "must-staple": (
        lambda lab, host: [option("must_staple = True")(host.directory), refuse_writes(lab, host)],
        "The option must_staple in",
    ),
    "cert-name": (in_host_directory(cli_ini("cert-name = other")), "The option cert-name in"),
    "key type": (
        in_host_directory(both(option("reuse_key = True"), cli_ini("key-type = rsa"))),
        "The option key-type in",
    ),
}


@pytest.mark.parametrize("row", CERTBOT_ROWS)
def test_certbot_renews_or_the_problem_is_reported(lab, host, row):
    damage, phrase = CERTBOT_ROWS[row]
    issue_once(lab, host, from_lets_encrypt)
    age_certbot_certificate(host, DAYS_LEFT)
    aged = host.certificate.read_bytes()
    env = install_certbot(host)
    damage(lab, host)
    command = "certbot renew -q --no-random-sleep-on-renew --config-dir=etc"
    output = run_renewal_and_daily_check(
        host, host.start("/bin/sh", "-c", command, env=env), "--certbot-dir=etc", env=env
    )
    assert (host.certificate.read_bytes() != aged) == (phrase is RENEWED)
    assert output == "" if phrase is RENEWED else phrase in output


def store_as_site(lab, host):
    for path in list(host.directory.glob("lego/certificates/*")):
        path.rename(str(path).replace(f"/{ZONE}.", "/site."))
    shutil.rmtree(host.directory / "lego/lego-renew")


def change_main_domain(lab, host):
    shutil.copy(host.directory / "lego.conf", host.directory / "trial.conf")
    edit("lego.conf", "trial.conf", f"lego/lego-renew/{ZONE}.json")(host.directory)
    configure(host, f"www.{ZONE} {ZONE}")


def export_pfx_with_openssl(lab, host):
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.format=RC2'")
    export_pfx(host, "changeit")


def refuse_writes_for_lego(lab, host):
    refuse_writes(lab, host)
    # With the same account, the CA could reuse its earlier validation of the domain.
    remove("lego/accounts")(host.directory)


def move_to_other_names(lab, host):
    configure(host, f"www.{ZONE}")


REUSE_KEY = setting("LEGO_FLAGS=--reuse-key")
LEGO_ROWS = {
    "healthy": (in_host_directory(both()), RENEWED),
    ".pfx exported with openssl": (export_pfx_with_openssl, RENEWED),
    "files from another config file": (change_main_domain, f"/{ZONE}.crt is overdue"),
    "no .json": (in_host_directory(both(REUSE_KEY, remove("lego/c*/*.json"))), RENEWED),
    "lego 5's flag": (in_host_directory(setting("LEGO_FLAGS='--renew-days 25'")), RENEWED),
    "--filename": (store_as_site, "site.crt is overdue"),
    "other names": (move_to_other_names, f"/{ZONE}.crt is overdue"),
    "relative path": (
        in_host_directory(setting("LEGO_PATH=lego")),
        "LEGO_PATH in lego.conf is a relative path",
    ),
    "CA down": (take_the_ca_down, "ca.example.net"),
    "writes refused": (refuse_writes_for_lego, "HTTP 400"),
    "key revoked": (revoke_the_key, "rejected the API key"),
    "no key": (in_host_directory(write("freens.ini", "")), "No FreeNS API key"),
}


@pytest.mark.parametrize("row", LEGO_ROWS)
def test_lego_renews_or_the_problem_is_reported(lab, host, row):
    damage, phrase = LEGO_ROWS[row]
    issue_once(lab, host, by_lego_renew)
    configure(host, ZONE)
    age(host, 90, DAYS_LEFT)
    aged = file(host, ".crt").read_bytes()
    damage(lab, host)
    output = run_renewal_and_daily_check(host, renew(host), "--lego-conf=lego.conf")
    not_renewed = [
        path for path in host.directory.glob("lego/c*/*.crt") if path.read_bytes() == aged
    ]
    assert (not_renewed == []) == (phrase is RENEWED)
    assert output == "" if phrase is RENEWED else phrase in output
