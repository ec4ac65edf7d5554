"""One run for one settings file: decide, obtain, install, reload, and report."""

from __future__ import annotations

import re
import sys
import time
from contextlib import closing
from dataclasses import replace

from certbot_dns_freens import console
from certbot_dns_freens.certificate import is_staging_server
from certbot_dns_freens.console import logger
from certbot_dns_freens.freens.api import Account
from certbot_dns_freens.freens.deadline import Deadline
from certbot_dns_freens.freens.errors import FreensError, KeyRejected
from certbot_dns_freens.freens.http import HttpClient
from certbot_dns_freens.freens.settings import load_settings
from certbot_dns_freens.times import day

from . import decision, install
from .accounts import set_failed_registration_aside
from .conf import LegoConf
from .config_index import ConfigIndex
from .decision import Need, Order
from .extra_formats import check_extra_formats, plan_extra_formats
from .lego_command import Lego
from .lego_process import Run
from .record import read_json
from .reload import run_reload_hook
from .stored import StoredCertificate, read_stored


def renew(conf: LegoConf, config_index: ConfigIndex, *, force: bool) -> int:
    """Bring a certificate in line with its settings. Return the exit status."""
    if conf.exposure:
        logger.warning("%s", conf.exposure)
    install.install(conf.directory)
    config_index.check_main_domain(conf)
    lego = Lego(conf)
    stored = read_stored(conf, config_index)
    order = decision.decide(stored, lego.flags, time.time(), force=force)
    stored.save_records()
    if decision.has_outdated_copies(stored, order):
        install.commit_copies(stored, order)
        install.install(conf.directory)
        stored = read_stored(conf, config_index)
    status = 0
    if not _is_idle(stored, lego, order):
        try:
            status = _obtain(stored, lego, order, force=force)
        finally:
            install.remove_work_folder(conf.directory)
        install.install(conf.directory)
        stored = read_stored(conf, config_index)

    _reload(stored, config_index)
    for report in check_extra_formats(stored, plan_extra_formats(stored, lego.flags)):
        logger.error("%s: %s", conf.path, report)
        status = status or 1
    return status


def _is_idle(stored: StoredCertificate, lego: Lego, order: Order) -> bool:
    """Tell whether lego need not even be run, and say what there is to say of the window."""
    if stored.certificate is None:
        return False
    certificate, warning = decision.with_renewal_window(stored.conf, stored.certificate)
    if warning:
        logger.warning("%s", warning)
    may_ask = time.time() >= stored.record.no_ari_until and lego.can_ask(certificate)
    if order.need is not Need.ARI_CHECK or may_ask:
        return False
    if console.is_terminal():
        due = day(certificate.due)
        console.say(
            f"The certificate for {stored.conf.domains[0]} is not due for renewal until {due}."
        )
    return True


def _reload(stored: StoredCertificate, config_index: ConfigIndex) -> None:
    """Run the hook if it is owed. One that takes the files away must not bring an order a run."""
    if stored.record.is_reloaded or not (stored.certificate and stored.has_pair):
        return
    try:
        run_reload_hook(stored)
    finally:
        after = read_stored(stored.conf, config_index)
        is_same = (after.stem, after.record.serial) == (stored.stem, stored.record.serial)
        if not (is_same and after.has_pair):
            stored.save_records(no_order_until=stored.certificate.due, is_reloaded=True)
            raise decision.hook_moved_files_error(stored)
    stored.save_records(is_reloaded=True)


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
    # A CA that refuses the predecessor (ARI), or an account that has gone, would fail at every run.
    if order.need is not Need.NEW and run.may_order_again:
        run = _run_lego(stored, lego, replace(order, need=Need.NEW))
    if run.status:
        run.log_cause(conf)
        logger.error("%s: lego failed, and no certificate was replaced.", conf.path)
        return max(run.status, 1)
    # lego exits 0 after our script's warnings, and after a failed clean-up.
    needs_attention = re.search(r"(?<!acme: )\b(warning|error): ", run.output)
    if needs_attention and not (is_idle or console.is_terminal()):
        print(run.output, end="", file=sys.stderr)
    try:
        certificate = install.verify(stored, order)
    except FreensError as error:
        raise FreensError(f"lego's new certificate was not installed. {error}") from None
    if certificate is None:
        if is_idle:
            return 0
        raise FreensError(
            "lego reported success, but did not write a new certificate.",
            f"If LEGO in {conf.path} is a wrapper script, check that it passes all its arguments "
            "to lego.",
        )
    # A wrapper around lego may have chosen the CA.
    issuer = str(read_json(install.work_file(stored, ".json")).get("certUrl"))
    is_staging = certificate.is_staging or is_staging_server(issuer)
    if is_staging and stored.certificate and not (stored.is_staging or force):
        raise decision.staging_refused(conf)
    install.commit(stored, order, certificate)
    return 0


def _run_lego(stored: StoredCertificate, lego: Lego, order: Order) -> Run:
    """Run lego, and again past each key that the CA does not know: lego 5's, then lego 4's."""
    for _ in range(3):
        run = lego.run(order, install.prepare_work_folder(stored, order))
        if run.status <= 0 or not set_failed_registration_aside(stored.conf, run.output):
            break
    return run


def _check_key(conf: LegoConf) -> None:
    """Raise an error if the API key is missing or rejected, which lego would learn mid-order."""
    if conf.is_wrapped or not conf.has_our_script:  # a wrapper may supply one
        return
    with closing(HttpClient(load_settings(environ=conf.environ))) as http:
        try:
            Account(http, Deadline(), retry_seconds=0).zones()
        except KeyRejected:
            raise
        except FreensError:  # it may pass, and the script has more patience
            pass
