"""Each remedy that `status` gives for a folder works when it is followed."""

import json
import re
import shutil

import pytest

from ..lab import pki
from ..lab.certbot_folder import add
from ..lab.host import BIN
from ..lab.lego_renew import configure, file
from ..lab.lego_renew import status as lego_status
from ..lab.stored import (
    age_certbots,
    by_lego_renew,
    follow,
    follow_quoted,
    from_lets_encrypt,
    install_certbot,
    issue_once,
)
from ..lab.world import ZONE
from .common import status
from .damage import CONF, both, option, plain_files, remove, rename_over, use_cloudflare, write

DAMAGE = {
    "renewal file lost": (remove(CONF), 1, "has no renewal file"),
    "renewal folder lost": (remove("etc/renewal"), 1, "has no renewal file"),
    "renewal file empty": (write(CONF, ""), 1, "names no usable authenticator"),
    "renewal file broken": (write(CONF, "[renewalparams"), 1, "line 1, is damaged"),
    "renamed over": (rename_over, 1, "live/lab lead outside"),
    "plain files": (plain_files, 1, "is a plain file"),
    "plugin gone": (use_cloudflare, 1, "cannot load the plugin dns-cloudflare"),
    "snap": (both(), 1, "cannot load the plugin dns-freens"),
    "snap, manual": (option("authenticator = manual"), 1, "--manual and no hook"),
}
ON_EACH = ("renewal file lost", "plugin gone", "snap")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.on_each_certbot] if kind in ON_EACH else [])
        for kind in DAMAGE
    ],
)
def test_the_printed_commands_lead_to_a_renewal_in_place(lab, host, kind):
    damage, code, phrase = DAMAGE[kind]
    issue_once(lab, host, from_lets_encrypt)
    age_certbots(host, 10)
    aged = host.certificate.read_bytes()
    env = install_certbot(host, is_snap=kind.startswith("snap"))
    if kind == "renewal file lost":
        add(host, "other", options="authenticator = webroot\nserver = https://other.test/")
    damage(host.directory)
    if kind == "snap, manual":
        option("dns_freens_credentials = ")(host.directory)
    output = status(host, "-q", **env).ends(code, phrase)
    output = re.sub(r"(?m)^  certbot renew --cert-name lab --config-dir etc$", "", output)
    follow(host, output, env)
    lab.time_passes()
    renewal = "certbot renew -q --no-random-sleep-on-renew --config-dir=etc --cert-name=lab"
    host.start("/bin/sh", "-c", renewal, env=env).ends(0)
    assert host.certificate.read_bytes() != aged
    assert list(host.directory.glob("etc/live/lab-*")) == []
    assert status(host, "-q", FREENS_CREDENTIALS=host.credentials, **env).ends(0) == ""


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (remove("etc/renewal/gone.conf"), 0),
        (write("etc/renewal/gone.conf", ""), 1),
        (both(write("etc/renewal/gone.conf", "["), remove("etc/live/gone")), 1),
        (remove("etc/archive/gone"), 1),
    ],
    ids=["no renewal file", "an empty one", "only a broken one", "no archive"],
)
def test_a_site_that_is_gone_can_be_retired(host, damage, code):
    add(host)
    add(host, "gone", days=(90, 10))
    damage(host.directory)
    follow_quoted(host, status(host, "-q").ends(code, "affects gone."), "rm")
    assert status(host, "-q").ends(0) == ""
    assert list(host.directory.glob("etc/*/gone*")) == []


def test_retiring_a_name_spares_the_archive_that_another_folder_links_to(host):
    add(host, "site")
    add(host, "site-0001")
    shutil.rmtree(host.directory / "etc/live/site")
    (host.directory / "etc/live/site-0001").rename(host.directory / "etc/live/site")
    served = (host.directory / "etc/live/site/privkey.pem").read_bytes()
    output = status(host, "-q").ends(1, "lead outside", "site-0001/cert.pem: No such file")
    follow_quoted(host, output, "rm")
    follow(host, output, {"PATH": "/usr/bin:/bin"})
    assert (host.directory / "etc/live/site/privkey.pem").read_bytes() == served
    assert status(host, "-q").ends(0) == ""


@pytest.mark.parametrize(("left", "is_told"), [(23, False), (22, True), (0.1, True), (-0.1, False)])
def test_an_unclaimed_certificate_is_told_from_overdue_until_it_has_expired(host, left, is_told):
    add(host)
    add(host, "restored", days=(90, left)).unlink()
    (host.directory / "etc/live/README").touch()
    (host.directory / "etc/live/alias").symlink_to("site")
    assert bool(status(host, "-q").ends(0)) == is_told
    listed = "affects restored." if is_told else "restored: nothing is known to renew"
    status(host).ends(0, listed, "2 certificates")


@pytest.mark.parametrize("way", ["link", "retire", "settings file"])
def test_an_unclaimed_certificate_of_legos_can_be_renewed_or_retired(lab, host, way):
    issue_once(lab, host, by_lego_renew)
    configure(host, ZONE)
    stem = f"www.{ZONE}" if way == "settings file" else "site"
    both = pki.write_certificates(host.directory, [ZONE if stem == "site" else stem], 90, 10)[1]
    for extension in (".crt", ".key", ".issuer.crt"):
        shutil.copy(both, file(host, extension, stem))
    output = lego_status(host, "-q").ends(0, f"{stem}.crt is overdue", "1 warning")
    if way == "link":
        follow(host, output, {"PATH": "/usr/bin:/bin"})
        assert file(host, ".key", stem).read_bytes() == file(host, ".key").read_bytes()
    elif way == "retire":
        follow_quoted(host, output, "rm")
    else:
        lines = re.search(r'(LEGO_PATH=\S+) and (DOMAINS=".*?")', " ".join(output.split())).groups()
        conf = configure(host, ZONE, "\n".join(lines)).rename(host.directory / "lego-www.conf")
        configure(host, ZONE)
        assert lego_status(host, "-q").ends(0) == ""  # that file claims it
        host.start(BIN / "lego-renew", conf).ends(0)
        assert file(host, ".crt", stem).read_bytes() != both.read_bytes()
    assert lego_status(host, "-q").ends(0) == ""


def test_a_host_with_no_certificate_of_ours_is_pointed_to_moving_in(host):
    add(host, options="authenticator = webroot")
    assert "--certbot-dir" not in status(host).ends(1, "docs/moving-in.md")


@pytest.mark.parametrize(
    ("private", "command"),
    [
        ("etc/archive", "status --certbot-dir=etc"),
        ("etc/live", "status --certbot-dir=etc"),
        ("etc/accounts", "status --certbot-dir=etc"),
        ("etc/accounts/*/*/one/regr.json", "status --certbot-dir=etc"),
        ("etc/renewal/site.conf", "status --certbot-dir=etc"),
        ("lego.conf", "status --lego-conf=lego.conf"),
        ("lego", "status --lego-conf=lego.conf"),
        ("freens.ini", f"check {ZONE}"),
    ],
)
def test_a_user_who_may_not_read_a_healthy_host_is_told_to_be_root(lab, host, private, command):
    if "lego" in command:
        issue_once(lab, host, by_lego_renew)
        configure(host, ZONE)
    add(host)
    next(host.directory.glob(private)).chmod(0)
    powerless = ["/usr/bin/setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    arguments = [*command.split(), "--json", f"--credentials={host.credentials}"]
    report = json.loads(host.start(*powerless, BIN / "freens-acme", *arguments).ends(1))
    fixes = {each["fix"] for each in report["findings"] if each["status"] != "ok"}
    assert fixes == {"Run this as root, or as a user who may read it."}


@pytest.mark.parametrize("line", ["must_staple = True", "LEGO_FLAGS=--must-staple"])
def test_must_staple_is_a_failure_with_lets_encrypt(host, line):
    if "LEGO" in line:
        configure(host, ZONE, f"unset LEGO_SERVER\n{line}")
        lego_status(host, "-q").ends(1, "--must-staple in lego.conf")
        return
    path = add(host)
    clean = path.read_text()
    path.write_text(f"{clean}{line}\n")
    status(host, "-q").ends(1, "The line must_staple in etc/renewal/site.conf", "Remove that line")
    path.write_text(clean)
    assert status(host, "-q").ends(0) == ""
