"""The manual's recipes and the shipped schedules, in a user's order and as they are written."""

import re
import shlex
import ssl

import pytest
from cryptography import x509

from ..lab import pki
from ..lab.api import KEY
from ..lab.daemons import wait_until
from ..lab.world import ZONE
from . import recipes

INSTALL, CERTBOT, LEGO = "docs/install.md", "docs/certbot.md", "docs/lego.md"
MONITORING, RELAY, CLIENTS = "docs/monitoring.md", "docs/relay.md", "docs/relay-clients.md"
MOVING_IN = ("docs/moving-in.md", "From `--manual`, webroot or another plugin")
HOOK = "/etc/letsencrypt/renewal-hooks/deploy/reload"
DUE = "sed -i '1i renew_before_expiry = 9 years' /etc/letsencrypt/renewal/*.conf"
CERTIFICATE = f"etc/letsencrypt/live/{ZONE}/cert.pem"
LEGO_CERTIFICATE = f"var/lib/lego/certificates/_.{ZONE}.crt"
BOTH = {ZONE, f"*.{ZONE}"}
SITE = f"""server {{
    listen 192.0.2.1:443 ssl;  # not on every address, since the lab has its own servers there
    server_name {ZONE} *.{ZONE};
    ssl_certificate /old.pem;
    ssl_certificate_key /old.pem;
}}
"""

pytestmark = pytest.mark.slow


def certbot_names(machine):
    return pki.names_in(machine.root / CERTIFICATE)


def cron(machine, name):
    lines = (machine.root / f"etc/cron.d/{name}").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
    [command] = [line.split(maxsplit=6)[6] for line in lines if line[:1].isdigit()]
    assert "%" not in command  # cron would cut the line there
    bare = {"HOME": "/root", "LOGNAME": "root", "SHELL": "/bin/sh"}
    return machine.start("/bin/sh", "-c", command, env=bare | variables | {"MAX_DELAY": "0"})


def start_nginx(lab, machine, pem="/old.pem", key="/old.pem"):
    machine.write("old.pem", lab.certificate.read_text())
    site = SITE.replace("certificate /old.pem", f"certificate {pem}")
    machine.write("etc/nginx/conf.d/site.conf", site.replace("key /old.pem", f"key {key}"))
    machine.shell("apt-get install --yes nginx")


def await_served(path):
    def is_served():
        pem = ssl.get_server_certificate(("192.0.2.1", 443)).encode()
        return x509.load_pem_x509_certificate(pem) == wanted

    wanted = x509.load_pem_x509_certificate(path.read_bytes())
    wait_until(is_served, f"nginx to serve {path}")


def move_in(machine):
    """Make the certificate one that was issued with --manual, and follow the manual's steps."""
    conf = f"/etc/letsencrypt/renewal/{ZONE}.conf"
    machine.shell(f"sed -i '/^manual_/d; s/^authenticator.*/authenticator = manual/' {conf}")
    machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew", status=1)
    assert f"--force-renewal --cert-name {ZONE}" in machine.shell("freens-acme status || true")
    machine.follow(*MOVING_IN)
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert machine.shell("ls /etc/letsencrypt/renewal") == f"{ZONE}.conf\n"


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_the_quick_start_renews_and_reloads_then_upgrades_and_removes(lab, boot, scheduler):
    machine = boot()
    hide_systemd = "mv /run/systemd/system /run/systemd/hidden"
    if scheduler == "cron":
        machine.shell(hide_systemd)
    machine.follow("README.md", "Quick start")
    assert certbot_names(machine) == BOTH
    live = f"/etc/letsencrypt/live/{ZONE}"
    start_nginx(lab, machine, f"{live}/fullchain.pem", f"{live}/privkey.pem")
    machine.shell("/etc/init.d/nginx start")  # with no init system, the package does not
    certificate = machine.root / CERTIFICATE
    first = certificate.read_bytes()

    def run(name, status=0):
        if scheduler == "cron":
            return cron(machine, name).ends(status)
        machine.shell(f"systemctl is-active --quiet {name}.timer")
        machine.shell(f"systemctl start {name}", status)
        return machine.mail() if status else ""

    await_served(certificate)
    assert (run("certbot-freens"), run("freens-status"), certificate.read_bytes()) == (
        "",
        "",
        first,
    )
    machine.shell(DUE)
    lab.api.fail("POST", 400)
    assert "HTTP 400" in run("certbot-freens", 1)
    lab.api.reset()
    assert (run("certbot-freens"), certificate.read_bytes() != first) == ("", True)
    await_served(certificate)
    lab.api.key = f"{KEY}2"
    assert "rejected the API key" in run("freens-status", 1)
    lab.api.reset()

    # A new version changes two files, and the owner has edited one of them.
    ours = "cron/freens-status" if scheduler == "cron" else "systemd/freens-status.service"
    machine.shell(
        f"echo '# mine' >>{HOOK}; echo '# newer' | tee -a packaging/reload packaging/{ours}"
    )
    machine.shell("sed -i 's/^__version__.*/__version__ = \"9.9\"/' certbot_dns_freens/__init__.py")
    # The build of an earlier version has left a package where there is now a module.
    stale = "build/lib/certbot_dns_freens/freens/api"
    machine.shell(f"mkdir -p {stale} && touch {stale}/__init__.py")
    output = machine.shell("packaging/install")
    assert [f"Kept your {HOOK}" in output, "freens-acme 9.9" in output] == [True, True]
    holders = machine.shell("grep -rlx '# newer' /etc").split()
    assert [path.rpartition("/")[2] for path in holders] == [ours.partition("/")[2]]

    machine.follow(INSTALL, "Remove")
    left = machine.shell("find /etc /opt /usr/local -name '*freens*' -o -name 'certbot*'")
    assert (left, certbot_names(machine)) == ("/etc/freens\n", BOTH)
    machine.shell(f"grep -q mine {HOOK} && cmp /key /etc/freens/credentials.ini")


def test_nginxs_installer_lego_and_the_other_clients(lab, boot):
    machine = boot()
    # As certbot's own instructions for pip have it.
    machine.shell("apt-get install --yes python3-venv && python3 -m venv /opt/certbot")
    machine.shell("/opt/certbot/bin/pip install certbot && ln -s /opt/certbot/bin/certbot /usr/bin")
    machine.follow(INSTALL, "The script", "Store the key")
    machine.follow(CERTBOT, "Get a certificate")
    move_in(machine)
    start_nginx(lab, machine)
    machine.shell("mv /etc/nginx/sites-enabled/default /default")
    machine.follow(CERTBOT, "Install it in nginx")
    machine.shell("mv /default /etc/nginx/sites-enabled/ && systemctl reload nginx")
    machine.shell(f"certbot certonly -n --webroot -w /var/www/html -d www.{ZONE}")
    files = [machine.root / CERTIFICATE, machine.root / CERTIFICATE.replace(ZONE, f"www.{ZONE}")]
    await_served(files[0])
    machine.follow(MONITORING, "Watch from outside")

    # With no reload hook, only the installer can make nginx serve the new certificate.
    machine.shell(f"rm {HOOK} && {DUE}")
    old = [file.read_bytes() for file in files]
    machine.shell("systemctl start certbot-freens")
    assert [file.read_bytes() in old for file in files] == [False, False]
    await_served(files[0])

    machine.shell("apt-get install --yes lego && packaging/install && systemctl start lego-freens")
    machine.follow(LEGO, "Get a certificate")
    machine.shell(f"test ! -e {HOOK} && test $(stat -c %a /etc/freens/lego.conf) = 600")
    assert pki.names_in(machine.root / LEGO_CERTIFICATE) == {f"*.{ZONE}"}
    machine.follow(LEGO, "dehydrated and other clients")
    assert pki.names_in(machine.root / f"var/lib/dehydrated/certs/{ZONE}/cert.pem") == BOTH
    [example] = recipes.blocks("docs/reference.md", "Library", "python")
    assert "Removed 1" in machine.shell(f"/opt/certbot/bin/python -c {shlex.quote(example)}")
    assert lab.account.txt() == []
    machine.follow(INSTALL, "Remove")
    machine.shell("certbot --version && test -e /etc/freens/lego.conf && ! command -v freens-acme")


def test_the_russian_quick_start_mail_servers_and_upkeep(lab, boot):
    machine = boot()
    page = "docs/quickstart.ru.md"
    machine.follow(page, *(each for each in recipes.sections(page) if recipes.blocks(page, each)))
    assert certbot_names(machine) == BOTH
    machine.follow(MONITORING, "Monitoring", "With Prometheus")
    machine.shell("! PATH=/bin /etc/cron.daily/freens-metrics")
    metrics = machine.root / "var/lib/prometheus/node-exporter/freens.prom"
    assert "freens_status_ok 1" in metrics.read_text()

    machine.shell("chmod 644 /etc/freens/credentials.ini")
    machine.shell("systemctl start freens-status", status=1)
    assert "chmod 600" in machine.mail()
    machine.shell("chmod 600 /etc/freens/credentials.ini")
    lab.api.key = f"{KEY}2"
    machine.write("key", f"dns_freens_api_key = {lab.api.key}\n")
    machine.follow(INSTALL, "Rotate the key")

    live = f"/etc/letsencrypt/live/{ZONE}"
    machine.write(
        "etc/dovecot/local.conf",
        f"ssl_cert = <{live}/fullchain.pem\nssl_key = <{live}/privkey.pem\n",
    )
    machine.shell(f"""
        echo 'postfix postfix/mailname string {ZONE}' | debconf-set-selections
        apt-get install --yes postfix dovecot-imapd
        postconf smtpd_tls_cert_file={live}/fullchain.pem smtpd_tls_key_file={live}/privkey.pem
        postconf myhostname={ZONE} default_process_limit=1 max_idle=3600s
        systemctl restart postfix dovecot""")
    wait_until(lambda: "on ports 25, 993" in machine.shell("freens-acme status --all"), "mail")
    for way in ("true", "mv /run/systemd/system /run/systemd/hidden"):
        machine.shell(way)
        renew = "certbot renew -q --force-renewal --no-random-sleep-on-renew"
        machine.shell(f"{renew} --no-directory-hooks")
        assert "On ports 25, 993, this host still" in machine.shell("freens-acme status -q")
        machine.shell(HOOK)
        wait_until(lambda: machine.shell("freens-acme status -q") == "", "the reloads")

    machine.follow(CERTBOT, "Add a name")
    assert certbot_names(machine) == {*BOTH, f"*.www.{ZONE}"}
    machine.follow("docs/zone.md", "Hosts under a wildcard record")
    machine.follow("docs/addresses.md", "Switching addresses")
    assert [line.partition(": ")[2] for line in lab.account.contents()] == [
        *["* A 192.0.2.20", "*.app A 192.0.2.1", "@ A 192.0.2.1", "app A 192.0.2.1"]
    ]


def test_the_single_file_and_the_lego_schedules(lab, boot, tmp_path):
    machine = boot()
    machine.follow(INSTALL, "Single file", "Store the key")
    machine.shell("! python3 -c 'import requests' 2>/dev/null")
    machine.follow(LEGO, "Run lego by hand", "Without the install script")
    machine.shell("cp packaging/cron/lego-freens /etc/cron.d/")
    certificate = machine.root / LEGO_CERTIFICATE
    assert lab.ca.validations() == 1  # lego-renew has taken over what was got by hand
    start_nginx(lab, machine, f"/{LEGO_CERTIFICATE}", f"/{LEGO_CERTIFICATE[:-3]}key")
    machine.shell("chown www-data /etc/freens/credentials.ini")
    assert cron(machine, "lego-freens").ends(0) == ""

    machine.shell(f"sed -i '/^DOMAINS/s/com/com www.{ZONE}/' /etc/freens/lego.conf")
    lab.api.fail("POST", 400)
    cron(machine, "lego-freens").ends(1, "HTTP 400")
    machine.shell("systemctl start lego-freens", status=1)
    assert "HTTP 400" in machine.mail()
    lab.api.reset()
    key = f"/{LEGO_CERTIFICATE[:-3]}key"
    machine.shell("chgrp -R www-data /var/lib/lego && chmod -R g+rX /var/lib/lego")
    machine.shell(f"chown nobody '{key}' /var/lib/lego/certificates")
    list_owners = "stat -c '%n %U %G %a' /var/lib/lego /var/lib/lego/certificates/*"
    owners = machine.shell(list_owners)
    machine.shell("systemctl start lego-freens")
    await_served(certificate)
    assert (machine.shell(list_owners), len(pki.names_in(certificate))) == (owners, 2)
    assert f"{key} nobody www-data 640" in owners

    machine.shell("systemctl stop nginx && nginx && mv /run/systemd/system /run/systemd/hidden")
    near = pki.write_certificates(tmp_path, [f"*.{ZONE}", f"www.{ZONE}"])[1].read_text()
    certificate.write_text(near.partition("-----BEGIN PRIVATE")[0])
    assert cron(machine, "lego-freens").ends(0) == ""
    await_served(certificate)
    machine.shell("rm /etc/init.d/nginx")
    assert "Could not reload nginx" in machine.shell("lego-renew --force", status=1)
    assert (machine.root / "var/lib/freens/reload-failed").exists()
    assert lab.account.txt() == []


def test_debians_certbot_by_hooks_and_by_the_package(lab, boot):
    machine = boot()
    machine.shell("apt-get install --yes certbot")
    assert "install.md#debian-package" in machine.shell("packaging/install", status=1)
    machine.shell("test ! -e /opt/certbot && test ! -e /etc/freens")
    machine.follow(INSTALL, "Store the key")
    machine.follow(CERTBOT, "Snap")
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert machine.shell("freens-acme status -q") == ""
    machine.write("var/lib/freens/reload-failed", "nginx")
    assert "The last reload failed" in machine.shell("freens-acme status -q", status=1)

    machine.shell(f"certbot delete -n --cert-name {ZONE} && rm /usr/local/bin/freens-acme")
    machine.follow(INSTALL, "Debian package")
    machine.follow(CERTBOT, "Get a certificate")
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert (certbot_names(machine), lab.account.txt()) == (BOTH, [])
    assert lab.ca.validations() >= 6
    move_in(machine)


def test_the_relay_and_each_clients_recipe(lab, boot):
    machine = boot()
    machine.follow(INSTALL, "Debian package", "Store the key")
    machine.follow(RELAY, "Set it up")
    wait_until(lambda: ssl.get_server_certificate(("192.0.2.10", 8443)), "the relay")
    assert machine.shell("systemctl show --value -p User freens-relay") == "freens-relay\n"
    first = ssl.get_server_certificate(("192.0.2.10", 8443))
    machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew")
    assert ssl.get_server_certificate(("192.0.2.10", 8443)) != first

    machine.follow(RELAY, "Grant a host its names", "Change its names", "Grant a subtree")
    machine.follow(RELAY, "Rotate a secret")
    machine.follow(CLIENTS, "Try a secret", "Our plugin and our script")
    machine.shell(f"freens-acme check {ZONE} && apt-get install --yes lego")
    before = lab.ca.validations()
    machine.follow(
        CLIENTS, "lego, by httpreq", "lego, by RFC 2136", "certbot-dns-rfc2136", "acme.sh"
    )
    validations = lab.ca.validations() - before
    assert (validations >= 6, lab.account.txt()) == (True, [])
    machine.follow(RELAY, "Watch it")
    assert "last challenge  20" in machine.shell("freens-acme grants")
    machine.follow(RELAY, "Revoke a host")
    assert "HTTP 401" in machine.shell(f"freens-acme check {ZONE}", status=1)
    log = machine.shell("systemctl stop freens-relay && journalctl -u freens-relay -o cat")
    assert log.count("web1 at ") == 2 * (validations + 1)  # and check's probe
    assert "Deactivated successfully" in log
