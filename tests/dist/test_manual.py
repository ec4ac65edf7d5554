"""The manual's recipes and the shipped schedules, run as they are written."""

import configparser
import re
import shlex
import zipfile

import pytest

from certbot_dns_freens import __version__

from ..lab import pki
from ..lab.world import ZONE
from .conftest import code_blocks

CERTBOT, LEGO = "docs/certbot.md", "docs/lego.md"
CERTBOT_CERTIFICATE = f"etc/letsencrypt/live/{ZONE}/cert.pem"
LEGO_CERTIFICATE = f"certificates/_.{ZONE}.crt"
BOTH = {ZONE, f"*.{ZONE}"}


def certbot_names(machine):
    return pki.names_in(machine.root / CERTBOT_CERTIFICATE)


def test_the_readme_and_the_library_example(lab, machine):
    machine.follow("README.md", "Install", "Get a certificate")
    assert certbot_names(machine) == BOTH
    assert pki.names_in(machine.root / "checkout/.lego" / LEGO_CERTIFICATE) == {f"*.{ZONE}"}
    [example] = code_blocks("docs/reference.md", "python")
    assert "Removed 1" in machine.shell(f"/opt/certbot/bin/python -c {shlex.quote(example)}")
    assert lab.account.txt() == []


def test_the_russian_quick_start(lab, machine):
    machine.follow("docs/quickstart.ru.md")
    assert certbot_names(machine) == BOTH
    assert lab.ca.validations() == 4
    assert lab.account.txt() == []


@pytest.mark.parametrize("recipe", ["Debian package", "Snap"])
def test_debians_certbot_issues_and_renews(lab, machine, recipe):
    if recipe == "Snap":
        machine.shell("apt-get install --yes certbot")
    machine.follow(CERTBOT, "Store the key", recipe)
    assert certbot_names(machine) == BOTH
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert lab.ca.validations() == 4
    assert lab.account.txt() == []
    if recipe == "Debian package":
        assert (
            machine.shell("freens-acme --version && lego-freens --version").count(__version__) == 2
        )


def test_lego_issues_through_the_pyz_on_a_bare_python(lab, machine):
    machine.shell(
        "! python3 -c 'import requests' 2>/dev/null && ! python3 -c 'import dns' 2>/dev/null"
    )
    machine.follow(CERTBOT, "Store the key")
    machine.follow(LEGO, "Install", "Run lego by hand")
    assert pki.names_in(machine.root / "checkout/.lego" / LEGO_CERTIFICATE) == {f"*.{ZONE}"}
    assert lab.account.txt() == []


def test_the_pyz_is_plain_python_for_3_9_with_every_licence():
    pyz = zipfile.ZipFile("dist/lego-freens.pyz")
    names = pyz.namelist()
    for name in (name for name in names if name.endswith("/METADATA")):
        floor = re.search(r"^Requires-Python: >= ?3\.(\d+)", pyz.read(name).decode(), re.MULTILINE)
        assert int(floor[1]) <= 9, name
    assert [name for name in names if name.endswith((".so", ".pyd", ".pyc"))] == []
    licensed = {name.split("-")[0] for name in names if re.search(r"\.dist-info/.*LICEN", name)}
    assert licensed == {name.split("-")[0] for name in names if name.endswith("/METADATA")}
    assert {"requests", "dnspython", "certbot_dns_freens"} <= licensed
    assert "certbot" not in licensed


def cron_job(machine, client):
    lines = (machine.root / f"etc/cron.d/{client}-freens").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
    [command] = [line.split(maxsplit=6)[6] for line in lines if line[:1].isdigit()]
    assert "%" not in command  # cron would cut the line there
    bare = {"HOME": "/root", "LOGNAME": "root", "SHELL": "/bin/sh"}
    return ["/bin/sh", "-c", command], bare | variables | {"MAX_DELAY": "0"}


def systemd_job(machine, client):
    unit = f"/etc/systemd/system/{client}-freens"
    assert machine.shell(f"systemd-analyze verify {unit}.service {unit}.timer") == ""
    parser = configparser.ConfigParser()
    parser.read(f"{machine.root}{unit}.service")
    variables = dict(pair.split("=") for pair in parser["Service"].get("Environment", "").split())
    return shlex.split(parser["Service"]["ExecStart"]), {"PATH": "/usr/bin:/bin", **variables}


def set_up_certbot(machine):
    machine.follow(CERTBOT, "Store the key", "Virtual environment", "Renewal")
    return machine.root / CERTBOT_CERTIFICATE


def set_up_lego(machine):
    machine.follow(CERTBOT, "Store the key")
    machine.follow(LEGO, "Install", "Renewal")
    machine.shell('echo "REQUESTS_CA_BUNDLE=$REQUESTS_CA_BUNDLE" >>/etc/freens/lego.conf')
    return machine.root / "var/lib/lego" / LEGO_CERTIFICATE


def bring_near_expiry(machine, client, certificate, scratch):
    if client == "certbot":
        machine.shell("sed -i '1i renew_before_expiry = 9 years' /etc/letsencrypt/renewal/*.conf")
    else:
        _, five_days = pki.write_certificates(scratch, [f"*.{ZONE}"])
        certificate.write_text(five_days.read_text().partition("-----BEGIN PRIVATE")[0])


@pytest.mark.parametrize("scheduler", ["cron", "systemd"])
@pytest.mark.parametrize(
    ("client", "lock"),
    [("certbot", "/run/certbot-freens.lock"), ("lego", "/var/lib/lego/renew.lock")],
)
def test_a_schedule_is_silent_renews_when_due_and_fails_aloud(
    lab, machine, tmp_path, client, lock, scheduler
):
    certificate = {"certbot": set_up_certbot, "lego": set_up_lego}[client](machine)
    machine.follow(f"docs/{client}.md", f"With {scheduler}")
    command, env = {"cron": cron_job, "systemd": systemd_job}[scheduler](machine, client)
    reloads = machine.reloads()

    lab.api.reset()
    assert machine.start(*command, env=env).ends(0) == ""
    assert lab.api.requests == []

    bring_near_expiry(machine, client, certificate, tmp_path)
    old = certificate.read_bytes()
    if scheduler == "cron":  # systemd never starts a unit twice
        machine.start("/usr/bin/flock", lock, *command, env=env).ends(1)
        assert lab.api.requests == []

    lab.api.fail("POST", 503)
    machine.start(*command, env=env).ends(1, "HTTP 503")
    assert (certificate.read_bytes(), machine.reloads()) == (old, reloads)

    lab.api.reset()
    assert machine.start(*command, env=env).ends(0) == ""
    assert certificate.read_bytes() != old
    assert machine.reloads() == reloads + 1
    assert lab.account.txt() == []
