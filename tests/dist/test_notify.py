"""A failure reaches a person, once, with its own text alone."""

import http.server
import threading
from urllib.parse import parse_qs

import pytest

from ..lab import network
from ..lab.api import KEY
from .common import MONITORING

pytestmark = pytest.mark.slow

NOTIFY = "/etc/freens/notify"
ODD_TEXT = '@/etc/passwd $(touch /ran) 100% "a" &b=c\n.\nкириллица'


@pytest.fixture
def posts():
    """The path and the body of each request to a local web server."""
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


def test_with_no_mailer_a_revoked_key_shows_at_login_until_it_is_mended(lab, boot):
    machine = boot(has_mailer=False)
    machine.follow("README.md", "Quick start")
    assert "needs attention" not in machine.log_in()
    lab.api.key = f"{KEY}2"
    machine.run_job("freens-status", 1)
    machine.run_job("certbot-freens")  # another job's clean run does not count
    screen = machine.log_in()
    assert "freens-status needs attention. As root, run: freens-acme status" in screen
    assert "rejected" not in screen
    lab.api.reset()
    machine.run_job("freens-status")
    assert "needs attention" not in machine.log_in()


@pytest.mark.parametrize("scheduler", ["systemd", "cron"])
def test_each_fault_makes_one_mail_with_its_own_text(lab, boot, scheduler):
    machine = boot()
    if scheduler == "cron":
        machine.hide_systemd()
    machine.follow("README.md", "Quick start")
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

    # A slip in the owner's edit loses no warning.
    machine.shell(f"cp {NOTIFY} /notify && sed -i '2i if' {NOTIFY}")
    [fallback] = machine.run_job("freens-status", 1)
    assert "chmod 600" in fallback
    assert "rejected" not in fallback
    machine.shell(f"cat /notify >{NOTIFY}")

    # A job that hangs, and ignores TERM.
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
        assert "result timeout" in mail


def test_the_examples_send_the_text_as_data_and_keep_their_tokens_private(boot, posts):
    machine = boot()
    machine.follow("README.md", "Quick start")
    machine.follow(MONITORING, "Get the warning")
    [mail] = machine.mails()
    assert "This is a test." in mail
    assert machine.shell(f"stat -c %a {NOTIFY}") == "700\n"
    machine.shell(
        f"sed -i -E '/#[a-z].*https/ s|#|| ; s|https://[^/]*|http://{network.SPARE}:8000|' {NOTIFY}"
    )
    machine.write("usr/local/bin/curl", '#!/bin/sh\necho "$*" >>/argv\nexec /usr/bin/curl "$@"\n')

    machine.run_job("freens-status")
    assert posts == [("/TOKEN", "")]
    for text in (ODD_TEXT, "я" * 5000, "-" + "я" * 5000):
        posts.clear()
        machine.write("text", text)
        assert machine.shell(f"{NOTIFY} lego-freens </text") == ""
        [(telegram, form), (webhook, body)] = posts
        assert telegram == "/botTOKEN/sendMessage"
        assert parse_qs(form) == {"chat_id": ["CHAT"], "text": [body]}
        assert webhook == "/TOPIC"
        assert text[:1000] in body
        assert len(body.encode()) <= 4096
    machine.shell("test ! -e /ran && grep -q data /argv && ! grep TOKEN /argv")


def test_a_reload_hook_can_do_under_the_timer_what_it_can_by_hand(boot):
    machine = boot()
    machine.shell("apt-get install --yes lego && packaging/install")
    machine.shell("cat /key >/etc/freens/credentials.ini && editor /etc/freens/lego.conf")
    hook = "runuser -u nobody -- touch /tmp/reloaded && /etc/freens/reload"
    machine.shell(f"echo 'RELOAD_HOOK=\"{hook}\"' >>/etc/freens/lego.conf")
    service = "[Service]\nExecStart=sleep infinity\nExecReload=touch /tmp/httpd\n"
    machine.write("etc/systemd/system/httpd.service", service)
    machine.shell("systemctl start httpd")
    assert machine.run_job("lego-freens") == []
    machine.shell("test -e /tmp/reloaded && test -e /tmp/httpd")
