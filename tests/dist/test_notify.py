"""Check that each failed job sends exactly one alert, which holds only the output of that run."""

import http.server
import threading
from urllib.parse import parse_qs

import pytest

from ..lab import network
from ..lab.api import KEY
from ..lab.daemons import wait_until
from .common import DUE, MONITORING, with_certificate
from .smarthost import smarthost

pytestmark = pytest.mark.slow

NOTIFY = "/etc/freens/notify"
HEARTBEAT = ("/TOKEN", "")
SPECIAL_CHARACTERS = '@/etc/passwd $(touch /ran) 100% "a" &b=c\n.\nкириллица'


@pytest.fixture
def posts():
    """Start a local web server, and yield a list of the path and body of each POST it receives."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, body.decode()))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer((network.SPARE, 8000), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield received
        server.shutdown()


def enable_notify_examples(machine):
    """Uncomment the Telegram, webhook and heartbeat examples, and point them at the lab."""
    address = f"http://{network.SPARE}:8000"
    machine.shell(f"sed -i -E '/#[a-z].*https/ s|#|| ; s|https://[^/]*|{address}|' {NOTIFY}")


def switch_to_cron(machine):
    machine.hide_systemd()
    machine.shell("packaging/install")
    return machine


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_revoked_api_key_shows_login_notice_and_stops_heartbeat(lab, boot, posts, scheduler):
    machine = with_certificate(boot(has_mailer=False, is_installed=True))
    if scheduler == "cron":
        switch_to_cron(machine)
    enable_notify_examples(machine)
    assert "needs attention" not in machine.log_in()
    lab.api.key = f"{KEY}2"
    machine.run_job("freens-status", 1)
    machine.run_job("certbot-freens")  # Another job's success must not send the heartbeat.
    assert HEARTBEAT not in posts
    assert "rejected" not in machine.log_in()
    assert "rejected the API key" in machine.follow_login_line("freens-status", 1)
    lab.api.reset()
    assert "rejected" not in machine.follow_login_line("freens-status", 0)
    assert "needs attention" not in machine.log_in()
    assert posts.count(HEARTBEAT) == 1

    machine.shell("mount -t tmpfs -o size=4k full /etc/motd.d && echo >/etc/motd.d/filler")
    lab.api.key = f"{KEY}2"
    machine.run_job("freens-status", 1)
    machine.run_job("certbot-freens")
    assert posts.count(HEARTBEAT) == 1
    lab.api.reset()
    machine.follow_login_line("freens-status", 0)
    assert "needs attention" not in machine.log_in()


def test_hanging_sendmail_does_not_block_webhooks_or_systemd_units(lab, boot, posts):
    machine = boot()
    machine.shell("apt-get install --yes certbot procps")
    machine.follow("README.md", "Quick start")
    enable_notify_examples(machine)
    machine.write("usr/sbin/sendmail", "#!/bin/sh\ntrap '' TERM\ntouch /hangs\nsleep 1000\n")
    lab.api.fail("POST", 400)
    machine.shell(f"{DUE} && systemctl start --no-block certbot")
    wait_until((machine.root / "hangs").exists, "sendmail to start", 200)
    wait_until(lambda: len(posts) == 2, "the Telegram and webhook requests", 20)
    assert "certbot-freens needs attention" in machine.log_in()
    machine.shell("while systemctl list-jobs | grep -q -e certbot -e freens; do sleep 1; done")
    assert "Starting freens-mail@certbot.service" in machine.shell("journalctl -o cat")
    assert "freens-mail" not in machine.shell("systemctl list-units --failed")
    assert "certbot" not in machine.shell(
        "systemctl list-units '*.service' --state=activating,deactivating"
    )
    machine.shell("! pgrep -x sendmail && ! pgrep -x sleep")


def test_smarthost_recipe_delivers_alert_to_external_address(lab, boot):
    machine = boot(has_mailer=False, is_installed=True)
    with smarthost(lab) as received:
        machine.follow(MONITORING, "Mail to an outside address")
        machine.run_job("freens-status", 1)
    [test, warning] = received
    assert "This is a test." in test
    assert "RCPT TO:<you@example.com>" in warning
    assert "Found no certificate" in warning


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_each_failure_sends_one_mail_with_only_that_runs_output(lab, boot, scheduler):
    machine = with_certificate(boot(is_installed=True))
    if scheduler == "cron":
        switch_to_cron(machine)
    lab.api.key = f"{KEY}2"
    [first] = machine.run_job("freens-status", 1)
    assert first.startswith("To: root Subject: freens-status needs attention")
    assert "rejected the API key" in first
    lab.api.reset()
    assert machine.run_job("freens-status") == []
    machine.shell("chmod 644 /etc/freens/credentials.ini")
    [second] = machine.run_job("freens-status", 1)
    assert "chmod 600" in second
    assert "rejected" not in second
    assert "Starting" not in second

    machine.shell("ln -s /dev/null /etc/systemd/system/freens-mail@.service")
    machine.shell("[ ! -d /run/systemd/system ] || systemctl daemon-reload")
    assert len(machine.run_job("freens-status", 1)) == 1
    machine.shell("rm /etc/systemd/system/freens-mail@.service")
    machine.shell("[ ! -d /run/systemd/system ] || systemctl daemon-reload")

    # The alert is still mailed if the user's edit has left a syntax error in notify.
    machine.shell(f"cp {NOTIFY} /notify && sed -i '2i if' {NOTIFY}")
    [fallback] = machine.run_job("freens-status", 1)
    assert "chmod 600" in fallback
    assert "rejected" not in fallback
    machine.shell(f"cat /notify >{NOTIFY}")

    # A job that hangs and ignores SIGTERM is killed, and the user gets an alert.
    machine.write("opt/certbot/bin/certbot", "#!/bin/sh\ntrap '' TERM\nsleep 1000\n")
    if scheduler == "cron":
        entry = (machine.root / "etc/cron.d/certbot-freens").read_text()
        assert "LIMITS=--kill-after=1m 6h" in entry
        limits = "--kill-after=1 1"
        machine.run_cron_entry("certbot-freens", LIMITS=limits, MAILTO="admin").ends(1)
        [mail] = machine.mails()
        assert mail.startswith("To: admin")
        assert "signal KILL" in mail
    else:
        limits = "[Service]\nTimeoutStartSec=1\nTimeoutStopSec=20\n"
        machine.write("etc/systemd/system/certbot-freens.service.d/short.conf", limits)
        machine.shell("systemctl daemon-reload")
        [mail] = machine.run_job("certbot-freens", 1)
        assert "certbot-freens.service failed. systemd gives the reason as 'timeout'" in mail


def test_notify_examples_send_text_unchanged_and_keep_tokens_off_command_line(boot, posts):
    machine = with_certificate(boot(is_installed=True))
    machine.follow(MONITORING, "Get the warning")
    [mail] = machine.mails()
    assert "This is a test." in mail
    assert machine.shell(f"stat -c %a {NOTIFY}") == "700\n"
    enable_notify_examples(machine)
    machine.write("usr/local/bin/curl", '#!/bin/sh\necho "$*" >>/argv\nexec /usr/bin/curl "$@"\n')

    machine.run_job("freens-status")
    assert posts == [HEARTBEAT]
    for text in (SPECIAL_CHARACTERS, "я" * 5000, "-" + "я" * 5000):
        posts.clear()
        machine.write("text", text)
        assert machine.shell(f"{NOTIFY} lego-freens </text") == ""
        [(webhook, body), (telegram, form)] = sorted(posts)
        assert telegram == "/botTOKEN/sendMessage"
        assert parse_qs(form) == {"chat_id": ["CHAT"], "text": [body]}
        assert webhook == "/TOPIC"
        assert text[:1000] in body
        assert len(body.encode()) <= 4096
    machine.shell("test ! -e /ran && grep -q data /argv && ! grep TOKEN /argv")


def test_lego_reload_hook_can_switch_user_and_reload_services_under_systemd(boot):
    machine = boot(is_installed=True)
    machine.shell("apt-get install --yes lego && packaging/install && editor /etc/freens/lego.conf")
    hook = "runuser -u nobody -- touch /tmp/reloaded && /etc/freens/reload"
    machine.shell(f"echo 'RELOAD_HOOK=\"{hook}\"' >>/etc/freens/lego.conf")
    service = "[Service]\nExecStart=sleep infinity\nExecReload=touch /tmp/httpd\n"
    machine.write("etc/systemd/system/httpd.service", service)
    machine.shell("systemctl start httpd")
    assert machine.run_job("lego-freens") == []
    machine.shell("test -e /tmp/reloaded && test -e /tmp/httpd")
