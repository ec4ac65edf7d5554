"""Install, upgrade and remove the project with `packaging/install` on booted Debian systems."""

import re

import pytest

from ..lab.account import NEVER
from ..lab.api import KEY
from ..lab.daemons import wait_until
from ..lab.stored import commands_in
from ..lab.world import ZONE
from .common import (
    BOTH,
    CERTBOT,
    CERTIFICATE,
    DUE,
    HOOK,
    INSTALL,
    SNAP,
    await_served,
    certbot_names,
    fetch_page,
    with_certificate,
)

pytestmark = pytest.mark.slow

UNITS = "/etc/systemd/system"
NOT_DUE = "sed -i /^renew_before_expiry/d /etc/letsencrypt/renewal/*.conf"
JOB_SUCCEEDED = "The job certbot-freens finished successfully"
FIRE_NOW = "[Timer]\nOnActiveSec=0\nAccuracySec=1ms\nRandomizedDelaySec=0\n"


def follow_quick_start(lab, machine):
    machine.follow("README.md", "Quick start", "Serve it")
    assert certbot_names(machine) == BOTH
    assert fetch_page(machine) == "Hello"
    assert lab.ca.orders() == 1


def renew_by_timer(machine, timer):
    """Make the certificate due, fire the systemd timer, and wait until the renewal finishes."""
    certificate = machine.root / CERTIFICATE
    first = certificate.read_bytes()
    machine.write(f"etc/systemd/system/{timer}.timer.d/now.conf", FIRE_NOW)
    machine.shell(f"{DUE} && systemctl daemon-reload && systemctl try-restart {timer}.timer")
    wait_until(lambda: certificate.read_bytes() != first, f"{timer}.timer to renew", 300)
    machine.shell(f"while systemctl list-jobs | grep -q {timer}; do sleep 0.1; done")
    machine.shell(NOT_DUE)


def installed_packages(machine):
    return set(machine.shell("dpkg-query --show --showformat '${Package}\n'").split())


def assert_failed_renewal_sends_alert(lab, machine, unit):
    """Check that a failed run of certbot's own systemd unit sends an alert.

    The next run succeeds. It must clear the alert, even though the unit prints a warning.
    """
    noisy = "[Service]\nExecStartPre=sh -c 'echo A library warns >&2'\n"
    machine.write(f"etc/systemd/system/{unit}.service.d/noisy.conf", noisy)
    machine.shell(f"systemctl daemon-reload && {DUE}")
    machine.shell("echo dns_freens_propagation_timeout = 0 >>/etc/freens/credentials.ini")
    lab.account.lag.update(a=NEVER, b=NEVER)
    [mail] = machine.run_job(unit, 1)
    assert "certbot-freens needs attention" in mail
    assert "Some challenges have failed" in mail
    assert "Some challenges have failed" in machine.follow_login_line("certbot-freens", 1)
    machine.mails()
    lab.account.lag.update(a=0, b=0)
    machine.shell("cat /key >/etc/freens/credentials.ini")
    assert machine.run_job(unit) == []
    assert JOB_SUCCEEDED in machine.shell(f"freens-report --run {unit}")
    assert "needs attention" not in machine.log_in()
    machine.shell(f"{NOT_DUE} && rm {UNITS}/{unit}.service.d/noisy.conf")


def leftover_files(machine):
    return machine.shell("find /etc /opt /usr/local -name '*freens*' -o -name notify").split()


def run_suggested_commands(machine, output):
    commands = re.findall(r"^  ((?:install|ln|systemctl) .*)", output, re.MULTILINE)
    machine.shell("\n".join(commands))


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_install_renew_upgrade_and_remove_work_on_host_without_certbot(lab, boot, scheduler):
    machine = boot()
    if scheduler == "cron":
        machine.hide_systemd()
    follow_quick_start(lab, machine)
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

    # A new version changes two files. The user has edited only the reload hook.
    unedited = "cron/freens-status" if scheduler == "cron" else "systemd/freens-status.service"
    machine.shell(f"echo '# mine' >>{HOOK}")
    machine.shell(f"echo '# newer' | tee -a packaging/reload packaging/{unedited}")
    machine.shell("sed -i 's/^__version__.*/__version__ = \"9.9\"/' certbot_dns_freens/__init__.py")
    # An earlier version left a package in build/ that has the same name as a current module.
    stale = "build/lib/certbot_dns_freens/freens/api"
    machine.shell(f"mkdir -p {stale} && touch {stale}/__init__.py")
    output = machine.shell("packaging/install")
    assert f"Kept your {HOOK}" in output
    assert "freens-acme 9.9" in output
    updated_files = machine.shell("grep -rlx '# newer' /etc").split()
    assert [path.rpartition("/")[2] for path in updated_files] == [unedited.partition("/")[2]]

    assert f"no longer be renewed:\n  {ZONE}\n" in machine.shell("packaging/install --remove")
    assert leftover_files(machine) == ["/etc/freens"]
    assert certbot_names(machine) == BOTH
    machine.shell("test ! -e /opt/certbot && ! command -v certbot")
    machine.shell(f"grep -q mine {HOOK} && cmp /key /etc/freens/credentials.ini")


def test_install_with_debian_certbot_builds_package_and_uses_certbot_timer(lab, boot):
    machine = boot()
    machine.shell("apt-get install --yes certbot && rm -r dist")
    before = installed_packages(machine)
    output = machine.shell("packaging/install")
    added = installed_packages(machine) - before
    print(f"The installer added {len(added)} packages: {sorted(added)}")
    assert "python3-certbot-dns-freens" in added
    assert len(added) < 30
    assert "certbot.timer renews" in output
    assert "freens-status.timer checks" in output
    follow_quick_start(lab, machine)
    renew_by_timer(machine, "certbot")
    await_served(machine.root / CERTIFICATE)
    assert fetch_page(machine) == "Hello"
    assert machine.run_job("freens-status") == []
    assert_failed_renewal_sends_alert(lab, machine, "certbot")

    # Without systemd, the installer prints the path of Debian's cron file. `--run` must accept it.
    machine.hide_systemd()
    machine.shell(DUE)
    lab.api.fail("POST", 400)
    assert "HTTP 400" in machine.shell("freens-report --run /etc/cron.d/certbot", status=1)
    lab.api.reset()
    assert JOB_SUCCEEDED in machine.shell("freens-report --run certbot")
    machine.shell(f"{NOT_DUE} && mv /run/systemd/hidden /run/systemd/system")

    machine.shell("systemctl disable --now certbot.timer")
    output = machine.shell("packaging/install", status=1)
    assert "Warning: no timer or cron job renews certbot's certificates" in output
    run_suggested_commands(machine, output)
    machine.shell("packaging/install")

    machine.shell(f"cd /etc/letsencrypt/renewal && sed s/dns-freens/webroot/ {ZONE}.conf >web.conf")
    machine.shell(f"""cd /etc/letsencrypt && cp -rL live/{ZONE} live/gone
        sed 's/webroot/dns-gone/; s/{ZONE}/gone/' renewal/web.conf >renewal/gone.conf""")
    # Run the real service, to show that `status` can run certbot inside the service's sandbox.
    [mail] = machine.run_job("freens-status", 1)
    assert "/usr/bin/certbot cannot load the plugin dns-gone" in mail
    assert f"renewed:\n  {ZONE}\nThe reload hook was also removed" in machine.shell(
        "packaging/install --remove"
    )
    assert "freens" not in machine.shell("systemctl list-units --failed")
    machine.shell("! command -v freens-acme")
    assert leftover_files(machine) == ["/etc/freens"]
    machine.shell("systemctl is-active certbot.timer && certbot --version")
    assert "freens" not in machine.shell("systemctl cat certbot.service")


def test_install_with_certbot_snap_prints_working_certbot_command(lab, boot):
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
    assert_failed_renewal_sends_alert(lab, machine, "snap.certbot.renew")
    assert ZONE in machine.shell("packaging/install --remove")
    assert leftover_files(machine) == ["/etc/freens"]
    machine.shell("systemctl is-active snap.certbot.renew.timer")


def test_status_prints_command_that_fixes_renewal_after_switch_to_snap(lab, boot):
    machine = with_certificate(boot(is_installed=True))
    machine.shell(f"rm -r /opt/certbot\n{SNAP}\nln -s /usr/bin/snap /snap/bin/lego")
    output = machine.shell("packaging/install", status=1)
    assert "the certbot snap cannot renew" in output
    assert "/snap/bin/lego cannot be used" in output
    machine.shell(f"test ! -e /etc/freens/lego.conf && test ! -e {UNITS}/certbot-freens.timer")
    [mail] = machine.run_job("freens-status", 1)
    assert "cannot load the plugin dns-freens" in mail
    report = machine.shell("freens-acme status -q", status=1)
    machine.shell("\n".join(commands_in(report)[0]))
    assert "Running freens-status.service" in machine.follow_login_line("freens-status", 0)
    renew_by_timer(machine, "snap.certbot.renew")


def test_install_fails_without_changes_if_certbot_or_cron_is_unsupported(boot):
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
def test_install_warns_about_missing_jobs_and_prints_working_fixes(boot, scheduler):
    """The installer also reports a missing sendmail, a stopped cron and a second certbot."""
    machine = boot(has_mailer=False)
    machine.write("usr/local/bin/lego", "#!/bin/sh\n")
    machine.shell("systemctl stop cron")
    if scheduler == "cron":
        machine.hide_systemd()
    clone = machine.shell("find . | sort")
    output = machine.shell("PATH=/opt/certbot/bin:$PATH packaging/install")
    assert machine.shell("find . | sort") == clone
    machine.shell("for name in certbot freens-acme lego-renew; do $name --version; done")
    assert "no sendmail command" in output
    assert ("cron is not running" in output) == (scheduler == "cron")
    machine.shell("grep -x LEGO=/usr/local/bin/lego /etc/freens/lego.conf")

    machine.shell(f"/usr/sbin/cron && rm -f /etc/cron.d/*freens* {UNITS}/*freens*.*")
    output = machine.shell("packaging/install", status=1)
    assert "Warning: no timer or cron job renews certbot's certificates" in output
    assert "Warning: no timer or cron job checks" in output
    run_suggested_commands(machine, output)
    assert "Warning: no timer or cron job" not in machine.shell("packaging/install")

    machine.shell("apt-get install --yes certbot && touch /etc/letsencrypt/user-file")
    output = machine.shell("packaging/install", status=1)
    assert "Never run 'apt-get purge certbot'" in output
    machine.shell(f"yes | {output.splitlines()[-1]}")
    machine.shell("packaging/install && test -e /etc/letsencrypt/user-file")


def test_install_fails_if_timer_would_run_a_different_lego_renew(boot):
    machine = boot(is_installed=True)
    machine.write("usr/local/bin/lego-renew", "#!/bin/sh\n")
    output = machine.shell("packaging/install", status=1)
    assert "the timers or cron jobs would run /usr/local/bin/lego-renew" in output
    run_suggested_commands(machine, output)
    machine.shell("packaging/install && lego-renew --version | grep lego-renew")


def test_python_upgrade_sends_alert_and_install_repairs_the_venv(lab, boot):
    machine = with_certificate(boot(is_installed=True))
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
    assert leftover_files(machine) == ["/etc/freens"]


def test_install_and_remove_recognize_a_filled_in_lego_config(boot):
    machine = boot(is_installed=True)
    hint = "set EMAIL and DOMAINS in /etc/freens/lego.conf"
    assert hint in machine.shell("apt-get install --yes lego && packaging/install")
    assert hint not in machine.shell("editor /etc/freens/lego.conf && packaging/install")
    output = machine.shell("packaging/install --remove")
    assert "renewed:\n  the lego certificate configured in /etc/freens/lego.conf\n" in output


@pytest.mark.parametrize(
    ("release", "kind"),
    [("0.5", "systemd"), ("0.5", "cron"), ("0.5", "debian"), ("0.4", "systemd")],
)
def test_upgrade_from_earlier_release_keeps_edited_files_and_scheduled_jobs(
    lab, boot, release, kind
):
    machine = boot()
    if kind == "cron":
        machine.hide_systemd()
    machine.shell(f"apt-get install --yes lego {'certbot' * (kind == 'debian')}")
    machine.shell(f"/release-{release}/packaging/install")
    machine.shell("cat /key >/etc/freens/credentials.ini")
    machine.follow(CERTBOT, "Get a certificate")
    edited = f"{HOOK} /etc/freens/lego.conf"
    if release == "0.5" and kind != "debian":
        edited += " /etc/freens/notify"
    if kind == "cron":
        edited += " /etc/cron.d/freens-status"
        machine.shell("sed -i 's/MAILTO=root/MAILTO=admin/' /etc/cron.d/freens-status")
    machine.shell(f"echo '# mine' | tee -a {edited}")
    checksum_command = f"sha256sum {edited} /etc/freens/*.ini"
    checksums = machine.shell(checksum_command)

    output = machine.shell("packaging/install")
    assert "Warning" not in output
    assert ("Kept your /etc/freens/notify" in output) == ("notify" in edited)
    assert machine.shell(checksum_command) == checksums
    machine.shell("cmp packaging/reload /etc/freens/reload")  # An unedited file is replaced.
    renewal = "certbot" if kind == "debian" else "certbot-freens"
    for job in (renewal, "lego-freens", "freens-status"):
        assert machine.run_job(job) == []
    if release == "0.4":
        machine.follow("docs/changelog.md", "From 0.4 or earlier")
    lab.api.key = f"{KEY}2"
    [mail] = machine.run_job("freens-status", 1)
    assert "rejected the API key" in mail
    assert mail.startswith("To: admin" if kind == "cron" else "To: root")
    assert "freens-status needs attention" in machine.log_in()

    if "notify" in edited:
        machine.follow("docs/changelog.md", "If you have edited `notify`")
        machine.shell("grep -q mine /etc/freens/notify.old")
    machine.shell(DUE)
    machine.run_job(renewal, 1)
    assert "rejected the API key" in machine.follow_login_line("certbot-freens", 1)
