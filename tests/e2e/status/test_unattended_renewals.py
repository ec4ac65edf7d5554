"""Whatever has befallen a folder, a certificate is renewed, or a person is told in good time."""

import shutil

import pytest

from ...lab.certbot_directory import add
from ...lab.host import BIN
from ...lab.lego_renew import age, configure, export_pfx, file, renew
from ...lab.stored import (
    age_certbots,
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
    remove,
    rename_over,
    setting,
    use_cloudflare,
    write,
)

DAYS_LEFT = 18.5  # of 90: just over a fifth
RENEWED = None


def in_folder(damage):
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
    lab.api.fail("POST", 400)  # Pebble checks no CAA
    lab.publish()


def schedule(host, renewal, *places, env=None):
    """Run the renewal and the daily check. Return all that they have for a person."""
    renewal.wait()
    check = host.start(BIN / "freens-acme", "status", "-q", *places, env=env)
    check.wait()
    return " ".join(f"{renewal.output} {check.output}".split())


CERTBOT_ROWS = {
    "healthy": (in_folder(both()), RENEWED),
    "CA down": (take_the_ca_down, "ca.example.net"),
    "writes refused": (refuse_writes, "HTTP 400"),
    "key revoked": (revoke_the_key, "rejected the API key"),
    "CAA": (forbid_the_ca, "does not let letsencrypt.org"),
    "renewal file lost": (lose_the_renewal_file, "live/lab is overdue, and has no renewal file"),
    "renewal folder lost": (in_folder(remove("etc/renewal")), "has no renewal file"),
    "renewal file empty": (in_folder(write(CONF, "")), "names no usable authenticator"),
    "renamed over": (in_folder(rename_over), "lead outside"),
    "snap": (lambda lab, host: install_certbot(host, is_snap=True), "cannot load the plugin"),
    "plugin gone": (in_folder(use_cloudflare), "cannot load the plugin dns-cloudflare"),
    "must-staple": (
        lambda lab, host: [option("must_staple = True")(host.directory), refuse_writes(lab, host)],
        "The line must_staple in",
    ),
    "cert-name": (in_folder(cli_ini("cert-name = other")), "The line cert-name in"),
    "key type": (
        in_folder(both(option("reuse_key = True"), cli_ini("key-type = rsa"))),
        "The line key-type in",
    ),
}


@pytest.mark.parametrize("row", CERTBOT_ROWS)
def test_certbot(lab, host, row):
    damage, phrase = CERTBOT_ROWS[row]
    issue_once(lab, host, from_lets_encrypt)
    age_certbots(host, DAYS_LEFT)
    aged = host.certificate.read_bytes()
    env = install_certbot(host)
    damage(lab, host)
    command = "certbot renew -q --no-random-sleep-on-renew --config-dir=etc"
    told = schedule(
        host, host.start("/bin/sh", "-c", command, env=env), "--certbot-dir=etc", env=env
    )
    assert (host.certificate.read_bytes() != aged) == (phrase is RENEWED)
    assert told == "" if phrase is RENEWED else phrase in told


def store_as_site(lab, host):
    for path in list(host.directory.glob("lego/certificates/*")):
        path.rename(str(path).replace(f"/{ZONE}.", "/site."))
    shutil.rmtree(host.directory / "lego/lego-renew")


def put_another_name_first(lab, host):
    shutil.copy(host.directory / "lego.conf", host.directory / "trial.conf")
    edit("lego.conf", "trial.conf", f"lego/lego-renew/{ZONE}.json")(host.directory)
    configure(host, f"www.{ZONE} {ZONE}")


def rework_the_pfx(lab, host):
    configure(host, ZONE, "LEGO_FLAGS='--pfx --pfx.format=RC2'")
    export_pfx(host, "changeit")


def refuse_legos_writes(lab, host):
    refuse_writes(lab, host)
    remove("lego/accounts")(host.directory)  # or the CA may reuse its proof of the one name


def move_to_other_names(lab, host):
    configure(host, f"www.{ZONE}")


REUSE_KEY = setting("LEGO_FLAGS=--reuse-key")
LEGO_ROWS = {
    "healthy": (in_folder(both()), RENEWED),
    "reworked .pfx": (rework_the_pfx, RENEWED),
    "a trial's files": (put_another_name_first, f"/{ZONE}.crt is overdue"),
    "no .json": (in_folder(both(REUSE_KEY, remove("lego/c*/*.json"))), RENEWED),
    "lego 5's flag": (in_folder(setting("LEGO_FLAGS='--renew-days 25'")), RENEWED),
    "--filename": (store_as_site, "site.crt is overdue"),
    "other names": (move_to_other_names, f"/{ZONE}.crt is overdue"),
    "relative path": (in_folder(setting("LEGO_PATH=lego")), "LEGO_PATH is relative"),
    "CA down": (take_the_ca_down, "ca.example.net"),
    "writes refused": (refuse_legos_writes, "HTTP 400"),
    "key revoked": (revoke_the_key, "rejected the API key"),
    "no key": (in_folder(write("freens.ini", "")), "No FreeNS API key"),
}


@pytest.mark.parametrize("row", LEGO_ROWS)
def test_lego(lab, host, row):
    damage, phrase = LEGO_ROWS[row]
    issue_once(lab, host, by_lego_renew)
    configure(host, ZONE)
    age(host, 90, DAYS_LEFT)
    aged = file(host, ".crt").read_bytes()
    damage(lab, host)
    told = schedule(host, renew(host), "--lego-conf=lego.conf")
    left = [path for path in host.directory.glob("lego/c*/*.crt") if path.read_bytes() == aged]
    assert (left == []) == (phrase is RENEWED)
    assert told == "" if phrase is RENEWED else phrase in told
