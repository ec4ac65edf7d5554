"""The certbot authenticator plugin for FreeNS."""

from __future__ import annotations

import dataclasses
import logging
import os
from contextlib import suppress
from typing import Any, Callable

from acme import challenges
from certbot import achallenges, errors, interfaces
from certbot.display import ops
from certbot.display import util as display
from certbot.plugins import common

from .freens.connection import open_account, open_dns
from .freens.errors import BrokenDnssec, FreensError, Misplaced, MissingKey
from .freens.names import parse_name
from .freens.placement import Placer
from .freens.preflight import check_dnssec
from .freens.records import Challenge
from .freens.settings import (
    DEFAULT_CREDENTIALS,
    RawValue,
    Settings,
    credentials_path,
    load_settings,
    parse_setting,
)
from .freens.solver import Solver

logger = logging.getLogger(__name__)


class _OutageWarningsAsErrors(logging.Handler):
    """A log handler that raises the level of some messages from WARNING to ERROR.

    It applies to the messages that say that a DNS name will stop resolving.

    A cron job usually runs `certbot --quiet`, which hides warnings but prints errors. At the ERROR
    level the message is printed, and cron mails it to the user.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "outage", False):
            # certbot's handlers are on the root logger, so they see the changed level.
            record.levelno = logging.ERROR
            record.levelname = "ERROR"


logging.getLogger("certbot_dns_freens").addHandler(_OutageWarningsAsErrors())


class Authenticator(common.Plugin):
    """A certbot authenticator that answers dns-01 challenges with TXT records in FreeNS.

    This class does not extend certbot's `DNSAuthenticator`, which adds records one at a time and
    always sleeps for a fixed time. `DNSAuthenticator` also prints any malformed line of a
    credentials file, which could reveal the API key.
    """

    description = "Obtain certificates using a DNS TXT record (if you are using FreeNS for DNS)."

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._solver: Solver | None = None
        self._seconds_by_server: dict[str, float | None] = {}
        self._used_settings = Settings(api_key="")  # `perform` replaces this, for `auth_hint`.

    @classmethod
    def add_parser_arguments(cls, add: Callable[..., None]) -> None:
        # Make the path absolute, because certbot saves it for renewals, which run in another
        # directory.
        add(
            "credentials",
            type=_absolute,
            metavar="FILE",
            help=f"FreeNS credentials INI file. By default, {DEFAULT_CREDENTIALS} is used, unless "
            "FREENS_CREDENTIALS or an API key is set in the environment.",
        )
        add(
            "propagation-seconds",
            type=int,
            metavar="N",
            help="The maximum number of seconds to wait for the TXT records to reach the name "
            "servers. 0 skips the wait. This option overrides the propagation timeout in the "
            "credentials file and in the environment. If none is set, the timeout is 180.",
        )

    def prepare(self) -> None:
        """Save the path of the credentials file for future renewals.

        This cannot wait until `perform`, because certbot skips that method if the domains are
        already authorized.

        The credentials are not validated here, because `certbot plugins` also calls this method.
        """
        path = credentials_path(self.conf("credentials"), os.environ)
        # If the value is not a file, it may be the API key itself, which must not be saved.
        if path != DEFAULT_CREDENTIALS and os.path.isfile(path):
            self._keep_for_renewal(path)

    def more_info(self) -> str:
        return (
            "This plugin creates TXT records through the FreeNS API to answer dns-01 challenges, "
            "and waits until the FreeNS name servers publish the records."
        )

    def get_chall_pref(self, identifier: object) -> list[type[challenges.Challenge]]:
        return [challenges.DNS01]

    def perform(
        self, achalls: list[achallenges.AnnotatedChallenge]
    ) -> list[challenges.ChallengeResponse]:
        wanted = list(map(_challenge, achalls))
        try:
            settings = self._used_settings = self._settings()
            if self.config.allow_subset_of_names:
                wanted = _without_failing_domains(settings, wanted)
            self._solver = Solver(settings, progress=_notify)
            self._seconds_by_server = self._solver.present(wanted)
        except FreensError as error:
            self._close()  # `Solver.present` has already removed its records.
            raise errors.PluginError(str(error)) from None
        return [achall.response(achall.account_key) for achall in achalls]

    def cleanup(self, achalls: list[achallenges.AnnotatedChallenge]) -> None:
        try:
            if self._solver:
                self._solver.cleanup(map(_challenge, achalls))
        except FreensError as error:
            # A failed clean-up must not lose the certificate. Log it as an error, so that it is
            # shown even with --quiet.
            logger.error("%s", error)
        finally:
            self._close()

    def auth_hint(self, failed_achalls: list[achallenges.AnnotatedChallenge]) -> str:
        check = f"To check the DNS setup, run `freens-acme check {_domain(failed_achalls[0])}`."
        servers = self._seconds_by_server
        if not servers:
            return (
                "The plugin did not wait for the TXT records to reach the name servers, because "
                "the propagation timeout is 0. Raise the timeout with "
                f"{self._used_settings.option('propagation_timeout')}. {check}"
            )
        if silent := [server for server, seconds in servers.items() if seconds is None]:
            return (
                "This host could not confirm the TXT records on these name servers: "
                f"{', '.join(silent)}. Validation went ahead anyway, possibly before the records "
                f"were published. {check}"
            )
        return (
            f"The TXT records were published on {', '.join(servers)} before validation started, "
            "but the CA may have cached an earlier DNS answer.\n"
            "- If the CA reports an incorrect TXT value, try again in a minute.\n"
            "- If that error keeps coming back, another host may be requesting certificates for "
            "the same domain, and the CA may have cached that host's TXT value. To make the plugin "
            "wait for that cache to expire before each validation, set "
            f"{self._used_settings.option('min_wait')} to 60.\n"
            "- If the CA reports that it found no TXT record, try again in an hour.\n"
            "- For other errors, check the CAA records, DNSSEC and the zone's delegation.\n"
            f"{check}"
        )

    def _close(self) -> None:
        if self._solver:
            self._solver.close()
        self._solver = None

    def _settings(self) -> Settings:
        path = credentials_path(self.conf("credentials"), os.environ)
        try:
            settings = load_settings(path)
        except MissingKey:
            if path:
                raise
            path = self._ask_for_credentials()
            settings = load_settings(path)
        if path:
            self._keep_for_renewal(path)
        else:
            _notify(
                "The FreeNS API key was set with the environment variable FREENS_API_KEY or "
                "FREENS_API_KEY_FILE. certbot does not save environment variables, so set the same "
                "variable when you run `certbot renew`."
            )
        seconds = self.conf("propagation-seconds")
        if seconds is None:
            return settings
        flag = RawValue(str(seconds), f"--{self.option_name('propagation-seconds')}")
        limit = parse_setting("propagation_timeout", flag)
        option = (
            f"the certbot option {flag.source} (saved as {self.dest('propagation-seconds')} "
            "in the certificate's renewal configuration file)"
        )
        option_names = {**settings.option_names, "propagation_timeout": option}
        return dataclasses.replace(settings, propagation_timeout=limit, option_names=option_names)

    def _keep_for_renewal(self, credentials: str) -> None:
        setattr(self.config, self.dest("credentials"), _absolute(credentials))

    def _ask_for_credentials(self) -> str:
        question = "Input the path to your FreeNS credentials INI file"
        with suppress(EOFError):
            while not self.config.noninteractive_mode:
                # Validate the answer here. certbot's validator would log a rejected answer, which
                # may be the API key.
                code, path = ops.validated_directory(
                    lambda _: None, question, force_interactive=True
                )
                if code != display.OK:
                    break
                if os.path.isfile(_absolute(path.strip())):
                    return path.strip()
                _notify(
                    "That file does not exist. Enter the path of the file, not the API key itself."
                )
        raise MissingKey(
            "No FreeNS API key is configured.",
            f"Put `dns_freens_api_key = KEY` in {DEFAULT_CREDENTIALS}, or in a file that you pass "
            f"with --{self.option_name('credentials')}. "
            "You can also set the environment variable FREENS_API_KEY.",
        )


def _without_failing_domains(settings: Settings, wanted: list[Challenge]) -> list[Challenge]:
    """Filter out the challenges that cannot succeed, and return the rest.

    This function supports certbot's `--allow-subset-of-names` option. A challenge is filtered out
    only for one of these permanent problems:

    - The CA would look for the TXT record outside the zones that FreeNS serves for the account.
    - A relay is in use, and does not allow the record's name.
    - The domain has broken DNSSEC.

    Any other error is raised and stops the whole order. A temporary error must not exclude a
    domain, because certbot would also leave that domain out of all future renewals.
    """
    kept = []
    with open_account(settings) as account, open_dns(account) as dns:
        placer = Placer(account, dns)
        for challenge in wanted:
            try:
                check_dnssec(dns, [placer.place(parse_name(challenge.name))])
                kept.append(challenge)
            except (Misplaced, BrokenDnssec) as error:
                logger.error("%s", error)
    if not kept:
        raise FreensError(
            "None of the requested domains can be validated through FreeNS.",
            "See the error for each domain above.",
        )
    return kept


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _notify(line: str) -> None:
    with suppress(OSError):  # A closed terminal must not stop the clean-up.
        display.notify(line)


def _domain(achall: achallenges.AnnotatedChallenge) -> str:
    # certbot 5.3 added `identifier`, and warns when `domain` is used.
    return str(achall.identifier.value if hasattr(achall, "identifier") else achall.domain)


def _challenge(achall: achallenges.AnnotatedChallenge) -> Challenge:
    name = achall.validation_domain_name(_domain(achall))
    return Challenge(name, achall.validation(achall.account_key))


if hasattr(interfaces, "Authenticator"):
    interfaces.Authenticator.register(Authenticator)
else:
    # Older versions of certbot find plugins by these zope declarations. certbot 1.21 warns about
    # the declarations, and 2.0 crashes on them.
    import zope.interface

    zope.interface.classImplements(Authenticator, vars(interfaces)["IAuthenticator"])
    zope.interface.directlyProvides(Authenticator, vars(interfaces)["IPluginFactory"])
