"""`packaging/install` on each kind of host: what it sets up, what it says, and what it leaves."""

import re

import pytest

from ..lab.api import KEY
from ..lab.daemons import wait_until
from ..lab.world import ZONE
from .common import (
    BOTH,
    CERTBOT,
    CERTIFICATE,
    DUE,
    HOOK,
    INSTALL,
    await_served,
    certbot_names,
    fetch_page,
)

pytestmark = pytest.mark.slow

UNITS = "/etc/systemd/system"
NOT_DUE = "sed -i /^renew_before_expiry/d /etc/letsencrypt/renewal/*.conf"
FIRE_NOW = "[Timer]\nOnActiveSec=0\nAccuracySec=1ms\nRandomizedDelaySec=0\n"
# The real snap needs its store. This has its paths and its timer, around Debian's certbot.
SNAP = f"""
apt-get install --yes certbot
systemctl disable --now certbot.timer
mv /usr/bin/certbot /usr/bin/snap
mkdir -p /snap/bin && ln -s /usr/bin/snap /snap/bin/certbot && ln -s /snap/bin/certbot /usr/bin/
for kind in timer service; do
    cp /lib/systemd/system/certbot.$kind {UNITS}/snap.certbot.renew.$kind
done
systemctl enable --now snap.certbot.renew.timer
"""


def quick_start(lab, machine):
    machine.follow("README.md", "Quick start", "Serve it")
    assert certbot_names(machine) == BOTH
    assert fetch_page(machine) == "Hello"
    assert lab.ca.orders() == 1


def renew_by_timer(machine, timer):
    certificate = machine.root / CERTIFICATE
    first = certificate.read_bytes()
    machine.write(f"etc/systemd/system/{timer}.timer.d/now.conf", FIRE_NOW)
    machine.shell(f"{DUE} && systemctl daemon-reload && systemctl try-restart {timer}.timer")
    wait_until(lambda: certificate.read_bytes() != first, f"{timer}.timer to renew", 300)
    machine.shell(f"while systemctl list-jobs | grep -q {timer}; do sleep 0.1; done")
    machine.shell(NOT_DUE)


def packages(machine):
    return set(machine.shell("dpkg-query --show --showformat '${Package}\n'").split())


def leftovers(machine):
    return machine.shell("find /etc /opt /usr/local -name '*freens*' -o -name notify").split()


def follow_remedy(machine, output):
    commands = re.findall(r"^  ((?:install|systemctl) .*)", output, re.MULTILINE)
    machine.shell("\n".join(commands))


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_on_a_bare_debian_it_renews_and_reloads_then_upgrades_and_removes(lab, boot, scheduler):
    machine = boot()
    if scheduler == "cron":
        machine.hide_systemd()
    quick_start(lab, machine)
    certificate = machine.root / CERTIFICATE
    first = certificate.read_bytes()
    assert machine.run_job("certbot-freens") == []
    assert machine.run_job("freens-status") == []
    assert certificate.read_bytes() == first

    machine.shell(DUE)
    lab.api.fail("POST", 400)
    [mail] = machine.run_job("certbot-freens", 1)
    assert "HTTP 400" in mail
    lab.api.reset()
    machine.write("usr/local/sbin/deployed", "#!/bin/sh\ntouch /deployed\n")
    machine.shell("sed -i '/^.renewalparams/a renew_hook = deployed' /etc/letsencrypt/renewal/*")
    if scheduler == "cron":
        assert machine.run_job("certbot-freens") == []
    else:
        machine.shell(NOT_DUE)
        renew_by_timer(machine, "certbot-freens")
        machine.shell(f"rm -r {UNITS}/certbot-freens.timer.d")
    assert certificate.read_bytes() != first
    assert (machine.root / "deployed").exists()
    await_served(certificate)
    assert fetch_page(machine) == "Hello"

    # A new version changes two files, and the owner has edited one of them.
    ours = "cron/freens-status" if scheduler == "cron" else "systemd/freens-status.service"
    machine.shell(f"echo '# mine' >>{HOOK}")
    machine.shell(f"echo '# newer' | tee -a packaging/reload packaging/{ours}")
    machine.shell("sed -i 's/^__version__.*/__version__ = \"9.9\"/' certbot_dns_freens/__init__.py")
    # The build of an earlier version has left a package where there is now a module.
    stale = "build/lib/certbot_dns_freens/freens/api"
    machine.shell(f"mkdir -p {stale} && touch {stale}/__init__.py")
    output = machine.shell("packaging/install")
    assert f"Kept your {HOOK}" in output
    assert "freens-acme 9.9" in output
    holders = machine.shell("grep -rlx '# newer' /etc").split()
    assert [path.rpartition("/")[2] for path in holders] == [ours.partition("/")[2]]

    assert f"no longer be renewed:\n  {ZONE}\n" in machine.shell("packaging/install --remove")
    assert leftovers(machine) == ["/etc/freens"]
    assert certbot_names(machine) == BOTH
    machine.shell("test ! -e /opt/certbot && ! command -v certbot")
    machine.shell(f"grep -q mine {HOOK} && cmp /key /etc/freens/credentials.ini")


def test_with_debians_certbot_it_builds_the_package_and_leaves_the_timer_alone(lab, boot):
    machine = boot()
    machine.shell("apt-get install --yes certbot && rm -r dist")
    before = packages(machine)
    output = machine.shell("packaging/install")
    added = packages(machine) - before
    print(f"The installer added {len(added)} packages: {sorted(added)}")
    assert "python3-certbot-dns-freens" in added
    assert len(added) < 30
    assert "certbot.timer renews" in output
    assert "freens-status.timer checks" in output
    quick_start(lab, machine)
    renew_by_timer(machine, "certbot")
    await_served(machine.root / CERTIFICATE)
    assert fetch_page(machine) == "Hello"
    assert machine.run_job("freens-status") == []

    machine.shell("systemctl disable --now certbot.timer")
    output = machine.shell("packaging/install", status=1)
    assert "nothing renews certbot's certificates" in output
    follow_remedy(machine, output)
    machine.shell("packaging/install")

    machine.shell(f"cd /etc/letsencrypt/renewal && sed s/dns-freens/webroot/ {ZONE}.conf >web.conf")
    assert machine.shell("packaging/install --remove").endswith(f"renewed:\n  {ZONE}\n")
    machine.shell("! command -v freens-acme")
    assert leftovers(machine) == ["/etc/freens"]
    machine.shell("systemctl is-active certbot.timer && certbot --version")


def test_with_the_snap_it_prints_a_command_that_works(lab, boot):
    machine = boot()
    machine.shell(SNAP)
    output = machine.shell("packaging/install && cat /key >/etc/freens/credentials.ini")
    assert "snap.certbot.renew.timer renews" in output
    [command] = re.findall(r"  certbot certonly .*?'\*\.example\.com'", output, re.DOTALL)
    machine.shell(f"{command.replace('example.com', ZONE)} -n --agree-tos -m you@example.com")
    machine.shell(f"certbot delete -n --cert-name {ZONE}")
    machine.follow(CERTBOT, "Snap")
    renew_by_timer(machine, "snap.certbot.renew")
    assert machine.run_job("freens-status") == []
    assert ZONE in machine.shell("packaging/install --remove")
    assert leftovers(machine) == ["/etc/freens"]
    machine.shell("systemctl is-active snap.certbot.renew.timer")


def test_it_refuses_before_any_change_where_nothing_would_renew(boot):
    machine = boot()
    machine.write("usr/local/bin/certbot", "#!/bin/sh\n")
    assert "install.md#another-certbot" in machine.shell("packaging/install", status=1)
    machine.shell("rm /usr/local/bin/certbot /usr/sbin/cron && apt-get install --yes busybox")
    machine.hide_systemd()
    assert "Install cron" in machine.shell("packaging/install", status=1)
    machine.shell("ln -s /bin/busybox /usr/sbin/crond")
    assert "BusyBox" in machine.shell("packaging/install", status=1)
    machine.shell("test ! -e /opt/certbot && test ! -e /etc/freens && test ! -e /var/lib/freens")


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_it_claims_only_the_schedules_that_it_sees(boot, scheduler):
    machine = boot(has_mailer=False)
    machine.write("usr/local/bin/lego", "#!/bin/sh\n")
    machine.shell("systemctl stop cron")
    if scheduler == "cron":
        machine.hide_systemd()
    output = machine.shell("packaging/install")
    assert "no mailer" in output
    assert ("cron is not running" in output) == (scheduler == "cron")
    machine.shell("grep -x LEGO=/usr/local/bin/lego /etc/freens/lego.conf")

    machine.shell(f"/usr/sbin/cron && rm -f /etc/cron.d/*freens* {UNITS}/*freens*.*")
    output = machine.shell("packaging/install", status=1)
    assert "nothing renews certbot's certificates" in output
    assert "nothing checks" in output
    follow_remedy(machine, output)
    assert "Warning: nothing" not in machine.shell("packaging/install")

    machine.shell("apt-get install --yes certbot && touch /etc/letsencrypt/precious")
    output = machine.shell("packaging/install", status=1)
    assert "Never use purge" in output
    machine.shell(f"yes | {output.splitlines()[-1]}")
    machine.shell("packaging/install && test -e /etc/letsencrypt/precious")


def test_a_new_python_is_reported_and_the_installer_mends_it(lab, boot):
    machine = boot()
    machine.follow("README.md", "Quick start")
    machine.shell("/opt/certbot/bin/pip install certbot-nginx")
    machine.shell("apt-get -c /next/apt.conf install --yes python3-venv python3-pip-whl")
    assert "3.13" in machine.shell("python3 --version")
    for job in ("certbot-freens", "freens-status"):
        [mail] = machine.run_job(job, 1)
        assert "ModuleNotFoundError" in mail
        assert f"{job} needs attention" in machine.log_in()

    machine.shell("cp -a /opt/certbot /broken")
    machine.shell("packaging/install")
    machine.shell("/opt/certbot/bin/python -c 'import certbot_nginx'")
    assert machine.shell("ls /opt/certbot/lib") == "python3.13\n"
    renew_by_timer(machine, "certbot-freens")
    assert machine.run_job("freens-status") == []
    assert "needs attention" not in machine.log_in()

    machine.shell(f"rm -r /opt/certbot {UNITS}/certbot-freens.timer.d && mv /broken /opt/certbot")
    machine.follow(INSTALL, "Remove")
    assert leftovers(machine) == ["/etc/freens"]


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_a_host_set_up_by_0_4_keeps_its_edits_and_its_schedules(lab, boot, scheduler):
    machine = boot()
    if scheduler == "cron":
        machine.hide_systemd()
    machine.shell("apt-get install --yes lego && /release-0.4/packaging/install")
    machine.shell("cat /key >/etc/freens/credentials.ini")
    machine.follow(CERTBOT, "Get a certificate")
    edited = "/etc/cron.d/freens-status" if scheduler == "cron" else f"{UNITS}/freens-mail@.service"
    machine.shell(f"sed -i 's/MAILTO=root/MAILTO=admin/; s/To: root/To: admin/' {edited}")
    machine.shell(f"echo '# mine' | tee -a {HOOK} /etc/freens/lego.conf")
    list_edits = f"sha256sum {edited} {HOOK} /etc/freens/*.conf /etc/freens/*.ini"
    edits = machine.shell(list_edits)

    output = machine.shell("packaging/install")
    assert "Warning" not in output
    assert ("does not call notify" in output) == (scheduler == "cron")
    assert machine.shell(list_edits) == edits
    for job in ("certbot-freens", "lego-freens", "freens-status"):
        assert machine.run_job(job) == []
    lab.api.key = f"{KEY}2"
    [mail] = machine.run_job("freens-status", 1)
    assert "rejected the API key" in mail
    if scheduler == "cron":
        assert mail.startswith("From cron")
    else:
        assert mail.startswith("To: admin")
        assert "freens-status needs attention" in machine.log_in()


def test_schedules_copied_by_hand_give_way_after_the_changelogs_step(lab, boot):
    machine = boot()
    machine.shell("/release-0.4/packaging/install && rm /var/lib/freens/installed")
    assert "does not call notify" in machine.shell("packaging/install")
    [mail] = machine.run_job("freens-status", 1)
    assert "Found no certificate" in mail
    machine.shell("rm /var/lib/freens/installed")
    machine.follow("docs/changelog.md", "Before you upgrade")
    output = machine.shell("packaging/install")
    assert "Warning" not in output
    assert "does not call notify" not in output
