"""The commands that `status` suggests for damaged or unmanaged certificates work when run."""

import json
import re
import shutil

import pytest

from certbot_dns_freens.status.certbot.lineage import STAGING_SERVER

from ...lab.certbot_directory import SERVER, add
from ...lab.host import BIN
from ...lab.lego_renew import configure, store
from ...lab.lego_renew import status as lego_status
from ...lab.stored import (
    age_certbot_certificate,
    by_lego_renew,
    commands_in,
    follow,
    from_lets_encrypt,
    install_certbot,
    issue_once,
)
from ...lab.world import ZONE
from ..common import UNPRIVILEGED, status
from ..damage import (
    CONF,
    both,
    edit,
    option,
    point_symlinks_at_other_archive,
    remove,
    replace_symlinks_with_files,
    use_cloudflare,
    write,
)

TWO_FILES = [remove("etc/live/lab/chain.pem"), remove("etc/live/lab/cert.pem")]
DAMAGE = {
    "renewal file lost": (remove(CONF), 1, "has no renewal configuration file"),
    "renewal directory lost": (remove("etc/renewal"), 1, "has no renewal configuration file"),
    "renewal file empty": (write(CONF, ""), 1, "has no authenticator option"),
    "renewal file broken": (write(CONF, "[renewalparams"), 1, "has a syntax error on line 1"),
    "a plain copy": (
        both(replace_symlinks_with_files, remove(CONF), remove("etc/archive")),
        1,
        "no renewal configuration file",
    ),
    "a copy of two files": (
        both(replace_symlinks_with_files, remove(CONF), *TWO_FILES),
        1,
        "no renewal configuration file",
    ),
    "account lost": (remove("etc/accounts"), 1, "ACME account is missing from"),
    "account damaged": (write("etc/accounts/*/*/*/regr.json", "{"), 1, "regr.json is damaged"),
    "symlinks to another archive": (
        point_symlinks_at_other_archive,
        1,
        "live/lab do not point into",
    ),
    "plain files": (replace_symlinks_with_files, 1, "is a regular file"),
    "plugin gone": (use_cloudflare, 1, "cannot load the plugin dns-cloudflare"),
    "snap": (both(), 1, "cannot load the plugin dns-freens"),
    "snap, manual": (option("authenticator = manual"), 1, "--manual and no --manual-auth-hook"),
}
ON_EACH_CERTBOT = (
    "renewal file lost",
    "a copy of two files",
    "account lost",
    "plugin gone",
    "snap",
)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.on_each_certbot] if kind in ON_EACH_CERTBOT else [])
        for kind in DAMAGE
    ],
)
def test_suggested_commands_let_certbot_renew_under_the_same_name(lab, host, kind):
    damage, code, phrase = DAMAGE[kind]
    issue_once(lab, host, from_lets_encrypt)
    age_certbot_certificate(host, 10)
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
    ids=["no renewal file", "empty renewal file", "only a broken renewal file", "no archive"],
)
def test_suggested_command_deletes_remains_of_a_damaged_certificate(host, damage, code):
    add(host)
    add(host, "gone", days=(90, 10))
    damage(host.directory)
    follow(host, status(host, "-q").ends(code, 'Certificate "gone"'), deleting=True)
    assert status(host, "-q").ends(0) == ""
    assert list(host.directory.glob("etc/*/gone*")) == []


def test_delete_command_keeps_archive_that_another_certificate_uses(host):
    add(host, "site")
    add(host, "site-0001")
    shutil.rmtree(host.directory / "etc/live/site")
    (host.directory / "etc/live/site-0001").rename(host.directory / "etc/live/site")
    served = (host.directory / "etc/live/site/privkey.pem").read_bytes()
    output = status(host, "-q").ends(1, "do not point into", "site-0001/cert.pem: No such file")
    follow(host, output, deleting=True)
    follow(host, output)
    assert (host.directory / "etc/live/site/privkey.pem").read_bytes() == served
    assert status(host, "-q").ends(0) == ""


@pytest.mark.parametrize(
    ("days_left", "is_reported"), [(23, False), (22, True), (0.1, True), (-0.1, False)]
)
def test_status_warns_about_unmanaged_certificate_from_overdue_until_expiry(
    host, days_left, is_reported
):
    add(host)
    add(host, "restored", days=(90, days_left)).unlink()
    (host.directory / "etc/live/README").touch()
    (host.directory / "etc/live/alias").symlink_to("site")
    assert bool(status(host, "-q").ends(0)) == is_reported
    listed = (
        'Certificate "restored" (expiry date'
        if is_reported
        else 'Certificate "restored" (etc/live/restored/cert.pem) has no known certbot or lego'
    )
    status(host).ends(0, listed, "2 certificates")


@pytest.mark.parametrize("way", ["delete", "write a config file"])
def test_unmanaged_lego_certificate_can_be_renewed_or_deleted_as_suggested(lab, host, way):
    issue_once(lab, host, by_lego_renew)
    configure(host, ZONE)
    stem = f"www.{ZONE}"
    chain, _ = store(host, stem, [stem], (90, 10))
    aged = chain.read_bytes()
    output = lego_status(host, "-q").ends(0, f"{stem}.crt is overdue", "1 warning")
    places = []
    if way == "delete":
        follow(host, output, deleting=True)
        assert list(host.directory.glob("lego/*/www.*")) == []
    else:
        lines = re.search(r'(LEGO_PATH=\S+) and (DOMAINS=".*?")', " ".join(output.split())).groups()
        conf = configure(host, ZONE, "\n".join(lines)).rename(host.directory / "lego-www.conf")
        configure(host, ZONE)
        lego_status(host, "-q").ends(0, "1 warning")  # `status` does not read the new file yet.
        host.start(BIN / "lego-renew", conf).ends(0)
        assert chain.read_bytes() != aged
        places = ["--lego-conf", conf]
    assert lego_status(host, "-q", *places).ends(0) == ""


def test_delete_command_keeps_key_that_a_managed_certificate_uses(host):
    configure(host, f"{ZONE} www.{ZONE}")
    _, key = store(host, ZONE, [ZONE, f"www.{ZONE}"])
    chain, pinned = store(host, f"www.{ZONE}", [f"www.{ZONE}"], (90, 10))
    key.replace(pinned)
    key.symlink_to(pinned.name)
    assert commands_in(lego_status(host, "-q").ends(0, "is overdue")) == [[], [f"rm {chain}"]]


def test_unchecked_backup_config_does_not_hide_an_overdue_certificate(host):
    configure(host, ZONE).rename(host.directory / "lego.old.conf")
    configure(host, f"www.{ZONE} {ZONE}")
    store(host, ZONE, [ZONE], (90, 10))
    store(host, f"www.{ZONE}", [ZONE, f"www.{ZONE}"])
    lego_status(host, "-q").ends(0, f"/{ZONE}.crt is overdue")


def test_status_reports_duplicate_config_file_and_suggested_command_disables_it(host):
    copy = configure(host, ZONE, "LEGO_FLAGS='-k rsa2048'").rename(host.directory / "lego-2.conf")
    configure(host, ZONE)
    store(host, ZONE, [ZONE])
    output = lego_status(host, "-q", "--lego-conf", copy).ends(1, "lego-renew skips")
    assert output.count("lego-renew") == 1  # Running lego-renew would not help, so is not advised.
    follow(host, output)
    assert (copy.exists(), lego_status(host, "-q").ends(0)) == (False, "")


@pytest.mark.parametrize("link", ["etc/live/site/cert.pem", "etc/live/loop", "lego/certificates/*"])
def test_symlink_loop_does_not_stop_checks_of_other_certificates(host, link):
    add(host)
    add(host, "late", days=(90, 10))
    configure(host, ZONE)
    store(host, f"www.{ZONE}", [f"www.{ZONE}"], (90, 10))
    for name in {link.replace("*", f"{stem}.crt") for stem in (ZONE, "other")}:
        (host.directory / name).unlink(missing_ok=True)
        (host.directory / name).symlink_to(host.directory / name)
    status(host, "-q", "--lego-conf=lego.conf").ends(
        1, 'Certificate "late"', f'Certificate "www.{ZONE}"'
    )


def link_live_directory(host, name, target):
    shutil.rmtree(host.directory / "etc/live" / name)
    (host.directory / "etc/live" / name).symlink_to(target)


@pytest.mark.on_each_certbot
def test_two_renewal_files_for_one_live_directory_count_as_one_certificate(lab, host):
    issue_once(lab, host, from_lets_encrypt)
    age_certbot_certificate(host, 25)
    aged = host.certificate.read_bytes()
    text = (host.directory / CONF).read_text()
    shutil.copytree(host.directory / "etc/archive/lab", host.directory / "etc/archive/site")
    (host.directory / "etc/renewal/site.conf").write_text(re.sub(r"/lab\b", "/site", text))
    (host.directory / "etc/live/site").symlink_to("lab")
    status(host).ends(0, 'ok Certificate "lab"', "1 certificate: 0 failures, 0 warnings")
    host.certbot("renew", "-q", "--no-random-sleep-on-renew").ends(0)
    assert (host.directory / "etc/live/site/cert.pem").read_bytes() != aged


@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        (
            write("etc/renewal/site.conf", "["),
            "etc/renewal/lab.conf, refers to the same certificate. If lab.conf has the correct "
            "settings, disable site.conf with:",
        ),
        (
            replace_symlinks_with_files,
            "duplicate renewal configuration file, etc/renewal/site.conf. To disable the duplicate",
        ),
    ],
    ids=["damaged", "plain files"],
)
def test_suggested_commands_repair_live_directory_with_two_renewal_files(host, damage, advice):
    add(host, "site")
    add(host, "lab")
    link_live_directory(host, "site", "lab")
    damage(host.directory)
    served = (host.directory / "etc/live/site/privkey.pem").read_bytes()
    output = status(host, "-q").ends(1, "1 failure", advice)
    assert commands_in(output)[True] == []
    follow(host, output)
    assert (host.directory / "etc/live/site/privkey.pem").read_bytes() == served
    assert status(host, "-q").ends(0) == ""


def test_certificate_is_unmanaged_when_renewal_file_of_its_name_renews_another(host):
    add(host, "site", days=(90, 10))
    add(host, "new").rename(host.directory / "etc/renewal/site.conf")
    edit(r"\A", "archive_dir = etc/archive/new", "etc/renewal/site.conf")(host.directory)
    output = status(host, "-q").ends(0, "live/site is overdue")
    assert commands_in(output) == [[], ["rm -r etc/live/site etc/archive/site"]]


def test_status_suggests_archive_dir_when_live_directories_are_swapped(host):
    live = host.directory / "etc/live"
    for name in "ab":
        add(host, name)
    for old, new in ["ac", "ba", "cb"]:
        (live / old).rename(live / new)
    assert commands_in(status(host, "-q").ends(1, "Set archive_dir")) == [[], []]
    for name, other in ["ab", "ba"]:
        line = f"archive_dir = etc/archive/{other}"
        edit(r"\A", line, f"etc/renewal/{name}.conf")(host.directory)
    assert status(host, "-q").ends(0) == ""


def test_status_suggests_symlink_commands_after_archive_dir_is_set_to_a_new_directory(host):
    for name in "ab":
        add(host, name)
    edit(r"\A", "archive_dir = etc/archive/a", "etc/renewal/b.conf")(host.directory)
    status(host, "-q").ends(1, "a new, unused path. Then run `freens-acme status` again")
    edit("archive/a$", "archive/new", "etc/renewal/b.conf")(host.directory)
    follow(host, status(host, "-q").ends(1, "To recreate the symlinks, run:"))
    assert status(host, "-q").ends(0) == ""


@pytest.mark.on_each_certbot
def test_suggested_command_replaces_staging_certificate_from_production_ca(lab, host):
    host.issue([ZONE], "--test-cert", "--server", STAGING_SERVER).ends(0)
    env = install_certbot(host)
    output = status(host, "-q", **env).ends(0, "Browsers do not trust")
    assert commands_in(output)[True] == ["rm -r etc/renewal/lab.conf etc/live/lab etc/archive/lab"]
    lab.time_passes()
    follow(host, output, env)
    assert f"server = {SERVER}" in (host.directory / CONF).read_text()
    assert (status(host, "-q", **env).ends(0), lab.ca.orders()) == ("", 2)


def test_status_as_root_accepts_hook_with_only_the_group_execute_bit(host):
    hook = host.write_secret("hook", "#!/bin/sh\n")
    hook.chmod(0o654)  # The lab has only one user, so remove the owner's execute bit.
    add(host, options=f"authenticator = dns-freens\nrenew_hook = {hook}")
    unprivileged = ["/usr/bin/setpriv", "--bounding-set=-dac_override", BIN / "freens-acme"]
    flags = ["-q", "--certbot-dir=etc", "--credentials", host.credentials]
    assert host.start(*unprivileged, "status", *flags).ends(0) == ""


def test_status_links_to_moving_in_when_no_certificate_uses_freens(host):
    add(host, options="authenticator = webroot")
    output = status(host).ends(1, "docs/moving-in.md")
    assert "Request a certificate" not in " ".join(output.split())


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
def test_permission_error_advises_running_as_root(lab, host, private, command):
    if "lego" in command:
        issue_once(lab, host, by_lego_renew)
        configure(host, ZONE)
    add(host)
    next(host.directory.glob(private)).chmod(0)
    arguments = [*command.split(), "--json", f"--credentials={host.credentials}"]
    report = json.loads(host.start(*UNPRIVILEGED, BIN / "freens-acme", *arguments).ends(1))
    fixes = {each["fix"] for each in report["findings"] if each["status"] != "ok"}
    assert fixes == {"Run the command as root, or as another user who has read permission."}


@pytest.mark.parametrize("line", ["must_staple = True", "LEGO_FLAGS=--must-staple"])
def test_status_fails_for_must_staple_with_lets_encrypt(host, line):
    if "LEGO" in line:
        configure(host, ZONE, f"unset LEGO_SERVER\n{line}")
        lego_status(host, "-q").ends(1, "--must-staple in lego.conf")
        return
    path = add(host)
    clean = path.read_text()
    path.write_text(f"{clean}{line}\n")
    status(host, "-q").ends(
        1, "The option must_staple in etc/renewal/site.conf", "Remove the option"
    )
    path.write_text(clean)
    assert status(host, "-q").ends(0) == ""
