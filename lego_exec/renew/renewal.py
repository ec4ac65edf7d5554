"""The steps of `lego-renew` for one config file: decide, run lego, install, reload and report."""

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
from .accounts import move_unregistered_account
from .conf import LegoConf
from .config_index import ConfigIndex
from .decision import Need, Order
from .extra_formats import check_extra_formats, plan_extra_formats
from .lego_command import Lego
from .lego_process import LegoResult
from .record import read_json
from .reload import run_reload_hook
from .stored import StoredCertificate, read_stored


def renew(conf: LegoConf, config_index: ConfigIndex, *, force: bool) -> int:
    """Obtain or renew the certificate that a config file describes, if needed.

    Return the exit status for `lego-renew`.
    """
    if conf.permissions_warning:
        logger.warning("%s", conf.permissions_warning)
    install.install(conf.directory)
    config_index.check_main_domain(conf)
    lego = Lego(conf)
    stored = read_stored(conf, config_index)
    order = decision.decide(stored, lego.flags, time.time(), force=force)
    stored.save_records()
    if decision.outdated_copies(stored, order):
        install.commit_copies(stored, order)
        install.install(conf.directory)
        stored = read_stored(conf, config_index)
    status = 0
    if not _can_skip_lego(stored, lego, order):
        try:
            status = _obtain(stored, lego, order, force=force)
        finally:
            install.remove_work_directory(conf.directory)
        install.install(conf.directory)
        stored = read_stored(conf, config_index)

    _reload(stored, config_index)
    for report in check_extra_formats(stored, plan_extra_formats(stored, lego.flags)):
        logger.error("%s: %s", conf.path, report)
        status = status or 1
    return status


def _can_skip_lego(stored: StoredCertificate, lego: Lego, order: Order) -> bool:
    """Return True if `lego-renew` can finish without running lego.

    lego is needed to order a certificate, or to ask the CA whether to renew early (ARI).

    This function also prints two messages:

    - A warning, if the --days flag is too large for the certificate's lifetime.
    - The date when renewal is due, if lego is skipped and the output is a terminal.
    """
    if stored.certificate is None:
        return False
    certificate, warning = decision.with_renewal_window(stored.conf, stored.certificate)
    if warning:
        logger.warning("%s", warning)
    may_check_ari = time.time() >= stored.record.no_ari_until and lego.can_check_ari(certificate)
    if order.need is not Need.ARI_CHECK or may_check_ari:
        return False
    if console.is_terminal():
        due = day(certificate.due)
        console.say(
            f"The certificate for {stored.conf.domains[0]} is not due for renewal until {due}."
        )
    return True


def _reload(stored: StoredCertificate, config_index: ConfigIndex) -> None:
    """Run the reload hook, unless it has already succeeded for the current certificate.

    A badly written hook might move the certificate or its key instead of copying them. The next run
    would find no certificate and order a new one, and so would every later run.

    So if the hook has moved or changed those files, raise an error, and prevent new orders until
    the normal renewal date.
    """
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
    """Run lego. If lego obtains a new certificate, verify it and mark it as ready to install.

    Return 0 on success, and lego's exit status if lego failed.

    A test certificate from a staging CA can replace a production certificate only if `force` is
    True.
    """
    conf = stored.conf
    lego.check_script()
    if order.need is not Need.ARI_CHECK:
        install.check_replaceable(stored)
        _check_api_key(conf)
    run = _run_lego(stored, lego, order)
    only_checked_ari = order.need is Need.ARI_CHECK and not run.has_started_order
    if only_checked_ari and run.status:
        # Only the ARI check failed. A CA that is unreachable is not reported until renewal is due.
        return 0
    # A renewal would fail on every run if the CA rejects the reference to the old certificate
    # (ARI's `replaces` field), or if the account is gone. A new order avoids both problems.
    if order.need is not Need.NEW and run.may_order_again:
        run = _run_lego(stored, lego, replace(order, need=Need.NEW))
    if run.status:
        run.log_cause(conf)
        logger.error("%s: lego failed, and no certificate was replaced.", conf.path)
        return max(run.status, 1)
    # lego exits with 0 even if `lego-freens` printed a warning or failed to remove a TXT record.
    needs_attention = re.search(r"(?<!acme: )\b(warning|error): ", run.output)
    if needs_attention and not (only_checked_ari or console.is_terminal()):
        print(run.output, end="", file=sys.stderr)
    try:
        certificate = install.verify(stored, order)
    except FreensError as error:
        raise FreensError(
            f"lego obtained a new certificate, but lego-renew did not install it. {error}"
        ) from None
    if certificate is None:
        if only_checked_ari:
            return 0
        raise FreensError(
            "lego reported success, but did not write a new certificate.",
            f"If LEGO in {conf.path} is a wrapper script, check that it passes all its arguments "
            "to lego.",
        )
    # A wrapper script may have chosen a staging CA, which only the new certificate can show.
    issuer = str(read_json(install.work_file(stored, ".json")).get("certUrl"))
    is_staging = certificate.is_staging or is_staging_server(issuer)
    if is_staging and stored.certificate and not (stored.is_staging or force):
        raise decision.staging_replacement_error(conf)
    install.commit(stored, order, certificate)
    return 0


def _run_lego(stored: StoredCertificate, lego: Lego, order: Order) -> LegoResult:
    """Run lego. Retry if it fails because its ACME account is not registered at the CA.

    There are at most three attempts, each with a different account key:

    1. The key that lego 5 saved.
    2. The older key from lego 4, if there is one.
    3. A new key.
    """
    for _ in range(3):
        run = lego.run(order, install.prepare_work_directory(stored, order))
        if run.status <= 0 or not move_unregistered_account(stored.conf, run.output):
            break
    return run


def _check_api_key(conf: LegoConf) -> None:
    """Raise an error if the FreeNS API key is missing or is rejected.

    Without this check, the problem would show only after lego has placed an order at the CA.
    """
    # A wrapper script around lego or `lego-freens` may supply the API key by itself.
    if conf.is_wrapped or not conf.uses_bundled_script:
        return
    with closing(HttpClient(load_settings(environ=conf.environ))) as http:
        try:
            Account(http, Deadline(), retry_seconds=0).zones()
        except KeyRejected:
            raise
        # Any other error may be temporary, and `lego-freens` will retry for longer.
        except FreensError:
            pass
