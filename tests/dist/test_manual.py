"""The manual's recipes and the shipped schedules, in a user's order and as they are written."""

import re
import shlex
import ssl

import pytest

from ..lab import network, pki
from ..lab.api import KEY
from ..lab.daemons import Pebble, wait_until
from ..lab.world import ZONE
from . import recipes
from .common import (
    BOTH,
    CERTBOT,
    CERTIFICATE,
    CLIENTS,
    DUE,
    HOOK,
    INSTALL,
    LEGO,
    LEGO_CERTIFICATE,
    MONITORING,
    MOVING_IN,
    RELAY,
    await_served,
    certbot_names,
    fetch_page,
    start_nginx,
    with_certificate,
)
from .conftest import EDITOR

pytestmark = pytest.mark.slow


def move_in(machine):
    """Make the certificate one that was issued with --manual, and follow the manual's steps."""
    conf = f"/etc/letsencrypt/renewal/{ZONE}.conf"
    machine.shell(f"sed -i '/^manual_/d; s/^authenticator.*/authenticator = manual/' {conf}")
    machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew", status=1)
    assert f"certbot renew --cert-name {ZONE}" in machine.shell("freens-acme status || true")
    machine.follow(*MOVING_IN)
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert machine.shell("ls /etc/letsencrypt/renewal") == f"{ZONE}.conf\n"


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
    orders = lab.ca.orders()
    machine.follow(CERTBOT, "Install it in nginx")
    assert lab.ca.orders() == orders
    machine.shell("mv /default /etc/nginx/sites-enabled/ && systemctl reload nginx")
    machine.shell(f"certbot certonly -n --webroot -w /var/www/html -d www.{ZONE}")
    files = [machine.root / CERTIFICATE, machine.root / CERTIFICATE.replace(ZONE, f"www.{ZONE}")]
    await_served(files[0])
    machine.follow(MONITORING, "Watch from outside")

    machine.shell(DUE)
    old = [file.read_bytes() for file in files]
    machine.shell("systemctl start certbot-freens")
    assert [file.read_bytes() in old for file in files] == [False, False]
    await_served(files[0])

    machine.shell(f"rm {HOOK} && apt-get install --yes lego")
    machine.shell("packaging/install && systemctl start lego-freens")
    machine.follow(LEGO, "Get a certificate")
    machine.shell(f"test ! -e {HOOK} && test $(stat -c %a /etc/freens/lego.conf) = 600")
    assert pki.names_in(machine.root / LEGO_CERTIFICATE) == {f"*.{ZONE}"}
    [example] = recipes.blocks("docs/reference.md", "Library", "python")
    assert "Removed 1" in machine.shell(f"/opt/certbot/bin/python -c {shlex.quote(example)}")
    assert lab.account.txt() == []
    machine.follow(INSTALL, "Remove")
    machine.shell("certbot --version && test -e /etc/freens/lego.conf && ! command -v freens-acme")


def test_the_lego_page_leads_from_a_bare_host_to_a_served_site(boot, tmp_path):
    machine = boot()
    machine.write(
        "usr/bin/editor",
        (machine.root / "usr/bin/editor").read_text().replace('"*.', f'"{ZONE} app.'),
    )
    machine.follow(LEGO, "Get a certificate")
    [recipe] = recipes.blocks("README.md", "Serve it")
    [lines] = recipes.blocks(LEGO, "Get a certificate", "nginx")
    machine.shell(re.sub(r"( *ssl_certificate.*\n)+", lines, recipe))
    assert fetch_page(machine) == "Hello"

    # Another user's file beside the one that is named is not run.
    machine.shell("echo 'touch /ran' >/tmp/lego-other.conf && chown nobody /tmp/lego-other.conf")
    output = machine.shell("cp /etc/freens/lego.conf /tmp/a.conf && lego-renew /tmp/a.conf", 1)
    assert "has the same first name" in output
    machine.shell("test ! -e /ran")

    # A restore has brought back the blank sample, with another LEGO_PATH.
    near = pki.write_certificates(tmp_path, [f"mail.{ZONE}"], left=10)[1].read_text()
    machine.write("srv/lego/certificates/site.crt", near)
    machine.shell("sed 's|/var/lib|/srv|' packaging/lego.conf >/etc/freens/lego-old.conf")
    [mail] = machine.run_job("freens-status", 1)
    assert "/srv/lego/certificates/site.crt is overdue" in mail


def test_dehydrated_and_acme_sh_renew_reload_and_are_watched(lab, boot):
    machine = boot(is_installed=True)
    machine.follow(LEGO, "dehydrated", "acme.sh")
    assert pki.names_in(machine.root / f"var/lib/dehydrated/certs/{ZONE}/cert.pem") == BOTH
    served = machine.root / "etc/ssl/site.pem"
    assert (pki.names_in(served), lab.account.txt()) == (BOTH, [])
    start_nginx(lab, machine, "/etc/ssl/site.pem", "/etc/ssl/private/site.key")
    machine.follow(MONITORING, "Watch from outside")
    assert machine.run_job("freens-status") == []

    first, orders = served.read_bytes(), lab.ca.orders()
    machine.shell("sed -i '/^Le_NextRenewTime=/s/=.*/=1/' /root/.acme.sh/*/*.com.conf")
    machine.shell("echo RENEW_DAYS=9999 >/etc/dehydrated/conf.d/due.sh")
    for command in (
        machine.shell("crontab -l").split(maxsplit=5)[5],
        machine.shell("cat /etc/cron.d/dehydrated").split(maxsplit=2)[2],
    ):
        machine.shell(f"env -i HOME=/root PATH=/usr/bin:/bin sh -c {shlex.quote(command)}")
    assert (served.read_bytes() != first, lab.ca.orders()) == (True, orders + 2)
    await_served(served)
    assert machine.run_job("freens-status") == []


def test_another_users_hook_standalones_hooks_a_dummy_and_retiring(lab, boot):
    machine = boot(is_installed=True)
    live, conf = f"/etc/letsencrypt/live/{ZONE}", f"/etc/letsencrypt/renewal/{ZONE}.conf"
    machine.write(f"{live[1:]}/fullchain.pem", lab.certificate.read_text())
    [recipe] = recipes.blocks(CERTBOT, "Get a certificate")
    assert "live directory exists" in machine.shell(recipe, status=1)
    machine.shell(recipe)
    machine.shell(f"certbot delete -n --cert-name {ZONE}-0001 && mv {live} /dummy && rm {conf}")
    assert certbot_names(with_certificate(machine)) == BOTH

    machine.write("usr/local/bin/admins", "#!/bin/sh\n")
    machine.shell("chown nobody /usr/local/bin/admins && chmod 744 /usr/local/bin/admins")
    hooks = ["renew_hook = /usr/local/bin/admins", "pre_hook = admins", "post_hook = admins"]
    machine.shell("".join(f"sed -i '/^.renewalparams/a {line}' {conf}\n" for line in hooks))
    assert (machine.shell("freens-acme status -q"), machine.run_job("freens-status")) == ("", [])
    machine.follow(MOVING_IN[0], "From `--standalone`")
    assert machine.shell(f"grep -c _hook {conf}") == "1\n"

    machine.write("usr/bin/editor", EDITOR.replace('"*.', '"'))
    machine.follow(LEGO, "Get a certificate")
    machine.follow(MONITORING, "Retire a site")
    assert machine.shell("find /etc/letsencrypt/archive /var/lib/lego/certificates -type f") == ""
    assert machine.run_job("lego-freens") == []


def test_the_russian_quick_start_mail_servers_and_upkeep(lab, boot):
    machine = boot()
    page = "docs/quickstart.ru.md"
    machine.follow(page, *(each for each in recipes.sections(page) if recipes.blocks(page, each)))
    assert fetch_page(machine) == "Hello"
    machine.follow(MONITORING, "Monitoring", "With Prometheus")
    machine.shell("! PATH=/bin /etc/cron.daily/freens-metrics")
    metrics = machine.root / "var/lib/prometheus/node-exporter/freens.prom"
    assert "freens_status_ok 1" in metrics.read_text()

    machine.shell("chmod 644 /etc/freens/credentials.ini")
    [mail] = machine.run_job("freens-status", 1)
    assert "chmod 600" in mail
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
        postconf myhostname={ZONE} default_process_limit=1 max_idle=3600s
        systemctl restart postfix dovecot""")
    machine.follow(CERTBOT, "Postfix")
    wait_until(lambda: "on ports 25, 443, 993" in machine.shell("freens-acme status --all"), "mail")
    for way in ("true", "mv /run/systemd/system /run/systemd/hidden"):
        machine.shell(way)
        renew = "certbot renew -q --force-renewal --no-random-sleep-on-renew"
        machine.shell(f"{renew} --no-directory-hooks")
        assert "On ports 25, 443, 993, this host still" in machine.shell("freens-acme status -q")
        machine.shell(HOOK)
        wait_until(lambda: machine.shell("freens-acme status -q") == "", "the reloads")

    machine.follow(CERTBOT, "Add a name")
    assert certbot_names(machine) == {*BOTH, f"*.www.{ZONE}"}
    machine.follow("docs/zone.md", "Hosts under a wildcard record")
    machine.follow("docs/addresses.md", "Remove an address")
    assert [line.partition(": ")[2] for line in lab.account.contents()] == [
        *["*.app A 192.0.2.1", "@ A 192.0.2.1", "app A 192.0.2.1"]
    ]


def test_haproxy_on_one_of_two_hosts_and_a_switch_between_them(lab, boot):
    first, second = (with_certificate(boot(is_installed=True)) for _ in range(2))
    second.follow(CERTBOT, "HAProxy")
    second.follow("docs/addresses.md", "A test subdomain on two hosts")
    assert "192.0.2.20" in network.ask(network.RESOLVER, f"app.{ZONE}", "A").to_text()
    assert "192.0.2.10" not in str(lab.account.contents())

    second.shell(f"mv {HOOK} /reload")  # the recipe's hook has to reload by itself
    for machine in (first, second):
        old = (machine.root / CERTIFICATE).read_bytes()
        machine.shell(DUE)
        assert machine.run_job("certbot-freens") == []
        assert (machine.root / CERTIFICATE).read_bytes() != old
    await_served(second.root / CERTIFICATE)
    assert fetch_page(second) == "Hello"
    assert second.shell("stat -c %a /etc/haproxy/site.pem") == "600\n"

    second.shell(f"mv /reload {HOOK} && echo oops >>/etc/haproxy/haproxy.cfg")
    second.shell(HOOK, status=1)
    report = " ".join(second.shell("freens-acme status -q", status=1).split())
    assert "reload of haproxy failed" in report
    assert f"run: {HOOK}" in report
    second.shell("systemctl stop haproxy")
    second.shell(HOOK, status=1)
    assert "reload of haproxy failed" in second.shell("freens-acme status -q", status=1)
    second.shell(f"sed -i /oops/d /etc/haproxy/haproxy.cfg && systemctl start haproxy && {HOOK}")
    assert "reload" not in second.shell("freens-acme status -q")


def test_each_client_moves_to_a_ca_with_external_account_binding(lab, boot, tmp_path):
    hmac = "-" + "k" * 42 + "A"
    lab.registrar["example.net."] += ["other A 127.0.3.9"]
    lab.publish()
    other = Pebble(tmp_path / "other", lab.certificate, "127.0.3.9", {"kid-1": hmac})
    other.restart()
    machine = with_certificate(boot(is_installed=True))
    machine.follow(LEGO, "Get a certificate")
    variables = f"CA=https://other.example.net/dir KID=kid-1 HMAC={hmac}"
    machine.follow("docs/another-ca.md", "With certbot", "With lego", variables=variables)
    assert other.orders() == 2
    machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew")
    machine.shell("lego-renew --force")
    assert other.orders() == 4
    assert machine.run_job("freens-status") == []
    other.stop()


def test_the_single_file_and_the_lego_schedules(lab, boot, tmp_path):
    machine = boot()
    machine.follow(INSTALL, "Single file", "Store the key")
    machine.shell("! python3 -c 'import requests' 2>/dev/null")
    machine.shell("apt-get remove --yes python3-cryptography")
    machine.follow(LEGO, "lego 4 by hand")
    assert "apt-get install python3-cryptography" in machine.shell("lego-renew", status=1)
    machine.shell(
        "test ! -e /var/lib/lego/renew.lock && apt-get install --yes python3-cryptography"
    )
    machine.follow(LEGO, "Without the install script")
    machine.shell("cp packaging/cron/lego-freens /etc/cron.d/")
    certificate = machine.root / LEGO_CERTIFICATE
    assert lab.ca.validations() == 1  # lego-renew has taken over what was got by hand
    start_nginx(lab, machine, f"/{LEGO_CERTIFICATE}", f"/{LEGO_CERTIFICATE[:-3]}key")
    machine.shell("chown www-data /etc/freens/credentials.ini")
    assert machine.run_job("lego-freens") == []

    machine.shell(f"sed -i '/^DOMAINS/s/com/com www.{ZONE}/' /etc/freens/lego.conf")
    lab.api.fail("POST", 400)
    [mail] = machine.run_job("lego-freens", 1)
    assert "HTTP 400" in mail
    machine.shell("systemctl start lego-freens", status=1)
    [mail] = machine.mails()
    assert "HTTP 400" in mail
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

    machine.shell("cp -a /var/lib/lego /mine && cp /etc/freens/lego.conf /key /mine/")
    machine.shell("printf '%s\\n' LEGO_PATH=/mine FREENS_CREDENTIALS=/mine/key >>/mine/lego.conf")
    machine.shell("chown -R nobody:nogroup /mine && chgrp www-data /mine/certificates/*.key")
    orders = lab.ca.orders()
    output = machine.shell("runuser -u nobody -- lego-renew --force /mine/lego.conf", status=1)
    assert f"/mine/certificates/_.{ZONE}.key and keep its owner and its group" in output
    assert lab.ca.orders() == orders

    machine.shell("systemctl stop nginx && nginx && mv /run/systemd/system /run/systemd/hidden")
    near = pki.write_certificates(tmp_path, [f"*.{ZONE}", f"www.{ZONE}"])[1].read_text()
    certificate.write_text(near.partition("-----BEGIN PRIVATE")[0])
    assert machine.run_job("lego-freens") == []
    await_served(certificate)
    machine.shell("rm /etc/init.d/nginx")
    assert "Could not reload nginx" in machine.shell("lego-renew --force", status=1)
    assert lab.account.txt() == []

    # A service that has stopped is owed its reload for as long as it starts at boot.
    marker = machine.root / "var/lib/freens/reload-failed"
    hook = marker.read_text().splitlines()[1]
    machine.shell("nginx -s stop && while grep -qsx nginx /proc/*/comm; do sleep 0.1; done")
    assert "Could not reload nginx" in machine.shell(hook, status=1)
    machine.shell(f"rm /etc/rc?.d/S??nginx && {hook}")
    assert not marker.exists()


def test_the_debian_package_by_hand(lab, boot):
    machine = boot()
    machine.shell("rm -r dist")
    machine.follow(INSTALL, "Debian package", "Store the key")
    machine.follow(CERTBOT, "Get a certificate")
    assert machine.shell("certbot renew -q --force-renewal --no-random-sleep-on-renew") == ""
    assert certbot_names(machine) == BOTH
    assert lab.account.txt() == []
    move_in(machine)
    lab.api.key = f"{KEY}2"
    [mail] = machine.run_job("freens-status", 1)
    assert "rejected the API key" in mail
    assert "freens-status needs attention" in machine.log_in()


def test_the_relay_and_each_clients_recipe(lab, boot):
    machine = boot()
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
