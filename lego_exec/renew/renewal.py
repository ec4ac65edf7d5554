"""One run for one settings file: decide, obtain, install, reload, and report."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from certbot_dns_freens import console
from certbot_dns_freens.certificate import is_staging_server
from certbot_dns_freens.console import logger
from certbot_dns_freens.freens.api import Account
from certbot_dns_freens.freens.deadline import Deadline
from certbot_dns_freens.freens.errors import FreensError, KeyRejected, printable
from certbot_dns_freens.freens.http import HttpClient
from certbot_dns_freens.freens.settings import load_settings
from certbot_dns_freens.key_pair import is_pair
from certbot_dns_freens.times import day

from . import install
from .accounts import discard_failed_registration
from .conf import LegoConf
from .decision import Need, Order, decide, has_lagging_copies, staging_refused, with_window
from .lego import Lego, Run
from .record import read_json
from .reload import run_reload_hook
from .side_files import plan_side_files
from .stored import StoredCertificate, read_stored, save_records


def renew(conf: LegoConf, in_sight: Sequence[LegoConf], *, force: bool) -> int:
    """Bring a certificate in line with its settings. Return the exit status."""
    if conf.exposure:
        logger.warning("%s", conf.exposure)
    install.install(conf.directory)
    lego = Lego(conf)
    stored = install.with_mended_side_files(read_stored(conf, in_sight))
    order = decide(stored, lego.flags, time.time(), force=force)
    save_records(stored)
    if has_lagging_copies(stored, order):
        install.commit_copies(stored, order)
        install.install(conf.directory)
    status = 0
    if not _is_idle(stored, lego, order):
        try:
            status = _obtain(stored, lego, order, force=force)
        finally:
            install.remove_work_folder(conf.directory)
        install.install(conf.directory)

    stored = read_stored(conf, in_sight)
    _reload(stored)
    reports = plan_side_files(conf, stored.records, stored.stems, lego.flags).reports
    for report in dict.fromkeys(map(str, reports)):
        logger.error("%s: %s", conf.path, report)
    return status or int(bool(reports))


def _is_idle(stored: StoredCertificate, lego: Lego, order: Order) -> bool:
    """Tell whether lego need not even be run, and say what there is to say of the window."""
    if stored.certificate is None:
        return False
    certificate, warning = with_window(stored.conf, stored.certificate)
    if warning:
        logger.warning("%s", warning)
    if order.need is not Need.ARI_CHECK or lego.can_ask(certificate):
        return False
    if console.is_terminal():
        due = day(certificate.due)
        console.say(f"{stored.conf.domains[0]} is not due for renewal until {due}.")
    return True


def _reload(stored: StoredCertificate) -> None:
    if stored.record.is_reloaded or not is_pair(stored.file(".crt"), stored.file(".key")):
        return
    run_reload_hook(stored)
    records = {stem: replace(each, is_reloaded=True) for stem, each in stored.records.items()}
    save_records(replace(stored, records=records))


def _obtain(stored: StoredCertificate, lego: Lego, order: Order, *, force: bool) -> int:
    """Run lego, verify what it made, and mark that as ready. Return lego's status."""
    conf = stored.conf
    lego.check_script()
    if order.need is not Need.ARI_CHECK:
        install.check_replaceable(stored)
        _check_key(conf)
    run = _run_lego(stored, lego, order)
    is_idle = order.need is Need.ARI_CHECK and not run.has_begun
    if is_idle and run.status:
        return 0  # if the CA is out of reach, that can wait until renewal is due
    if run.status:
        if run.cause:
            logger.error("%s: %s", conf.path, "\n".join(map(printable, run.cause)))
        logger.error("%s: lego failed, and no certificate was replaced.", conf.path)
        return run.status if run.status > 0 else 128 - run.status
    # lego exits 0 after our script's warnings, and after a failed clean-up.
    needs_a_person = re.search(r"(?<!acme: )\b(warning|error): ", run.output)
    if needs_a_person and not (is_idle or console.is_terminal()):
        print(run.output, end="", file=sys.stderr)
    try:
        certificate = install.verify(stored, order)
    except FreensError as error:
        raise FreensError(f"lego's new certificate was not installed. {error}") from None
    if certificate is None:
        if is_idle:
            return 0
        raise FreensError("lego reported success, but made no new certificate.")
    # A wrapper around lego may have chosen the CA.
    issuer = str(read_json(install.work_file(stored, ".json")).get("certUrl"))
    is_staging = certificate.is_staging or is_staging_server(issuer)
    if is_staging and stored.certificate and not (stored.is_staging or force):
        raise staging_refused(conf)
    install.commit(stored, order, certificate)
    return 0


def _run_lego(stored: StoredCertificate, lego: Lego, order: Order) -> Run:
    """Run lego. If a renewal fails before its first challenge, try once more as a plain order.

    A CA that refuses the predecessor (ARI), or an account that has gone, would fail at every run.
    """
    run = lego.run(order, install.prepare_work_folder(stored, order))
    if run.status > 0 and discard_failed_registration(stored.conf, run.output):
        run = lego.run(order, install.prepare_work_folder(stored, order))
    is_renewal = order.need is Need.RENEWAL or (order.need is Need.ARI_CHECK and run.has_begun)
    if not is_renewal or run.status <= 0 or run.has_challenged:
        return run
    plain = replace(order, need=Need.NEW)
    second = lego.run(plain, install.prepare_work_folder(stored, plain))
    return second._replace(has_begun=True)


def _check_key(conf: LegoConf) -> None:
    """Raise an error if the API key is missing or rejected, which lego would learn mid-order."""
    if conf.has_wrapper:
        return
    with closing(HttpClient(load_settings(environ=conf.environ))) as http:
        try:
            Account(http, Deadline(), retry_seconds=0).zones()
        except KeyRejected:
            raise
        except FreensError:  # it may pass, and the script has more patience
            pass
