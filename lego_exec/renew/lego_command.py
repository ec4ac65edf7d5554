"""Build the command line and environment for the installed version of lego, 4 or 5."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from certbot_dns_freens.certificate import DAY, Certificate
from certbot_dns_freens.files import is_snap
from certbot_dns_freens.freens.errors import FreensError
from certbot_dns_freens.freens.threads import memoized

from .accounts import account_directories, check_layout
from .conf import LegoConf
from .decision import LEGO_5_FLAG, Need, Order
from .flags import VARIABLES, Flag, spelling, without_flags
from .lego_process import LegoResult, run_lego

HELP_SECONDS = 30
DISABLE_PROPAGATION_CHECK = "--dns.propagation-disable-ans"
# lego rejects this flag if it is combined with a flag that disables lego's propagation check.
FIXED_WAIT = "--dns.propagation-wait"
EXTRA_FORMAT_FLAGS = ("--pem", "--pfx", "--pfx.format", "--pfx.pass")
# The user's values for these flags are not passed on as they are. `lego-renew` reads them, and
# then decides what to pass to lego.
MANAGED_FLAGS = ("--days", "--dynamic", "--force-cert-domains", *EXTRA_FORMAT_FLAGS)
# These flags are left out if the installed lego lacks them, because that version behaves the same
# without them.
OPTIONAL = ("--ari-enable", "--ari-disable", "--disable-cn", "--dns.propagation-rns")
SECRETS = ("--hmac", "--pfx.pass")


class Lego:
    """The lego executable that `lego-renew` runs for one certificate.

    The version and features of lego are detected from the flags in its --help output, because some
    builds report their version only as `dev`.
    """

    def __init__(self, conf: LegoConf) -> None:
        self._conf = conf
        if is_snap(conf.program):
            raise FreensError(
                f"The program {conf.lego} is a snap. lego's snap is not allowed to run lego-freens "
                "or to write to LEGO_PATH.",
                "Install lego from your distribution or from lego's releases, and set LEGO in "
                f"{conf.path} to its path.",
            )
        # A wrapper script may depend on the config file's variables. lego itself does not, so its
        # cached help output can be shared between config files.
        environ = frozenset((conf.environ if conf.is_wrapped else os.environ).items())
        self._flags = {"run": _known_flags(conf.program, environ, "run")}
        self._is_version_5 = LEGO_5_FLAG in self._flags["run"]
        check_layout(conf, is_version_5=self._is_version_5)
        if not self._is_version_5:
            self._flags[""] = _known_flags(conf.program, environ)
            self._flags["renew"] = _known_flags(conf.program, environ, "renew")
        self.flags: set[str] = set().union(*self._flags.values())

    def check_script(self) -> None:
        """Raise an error if the script in EXEC_PATH is missing or is not executable.

        lego itself would notice this only after it has placed an order at the CA.
        """
        conf = self._conf
        if not shutil.which(conf.script, path=conf.environ.get("PATH")):
            raise FreensError(
                f"lego's DNS script {conf.script} was not found or is not executable.",
                f"Set EXEC_PATH in {conf.path} to the path of lego-freens.",
            )

    def unknown_flags(self) -> list[str]:
        """Return the configured flags that the installed lego does not support."""
        names = [flag.name for flag in self._conf.flags if flag.name.startswith("--")]
        passed = [name for name in names if name not in (*MANAGED_FLAGS, *OPTIONAL)]
        return [name for name in passed if not spelling(name, self.flags)]

    def can_check_ari(self, certificate: Certificate) -> bool:
        """Return True if lego can ask the CA whether this certificate should be renewed early.

        lego asks with the protocol ARI (ACME Renewal Information).
        """
        if self._is_version_5:
            return True
        has_ari = not self._flags["renew"].isdisjoint({"--ari-disable", "--ari-enable"})
        # lego 4 counts the remaining time in whole days. With less than one day left, it renews
        # even with --days=0.
        return has_ari and certificate.expires - time.time() > 1.1 * DAY

    def run(self, order: Order, work: Path) -> LegoResult:
        """Run lego once for this order, with `work` as lego's data directory."""
        conf = self._conf
        # lego's own pauses are not needed. `lego-freens` waits for DNS propagation, and pauses
        # between two challenges if they use the same DNS name.
        environ = {"EXEC_POLLING_INTERVAL": "1", "EXEC_SEQUENCE_INTERVAL": "0"}
        environ |= without_flags(conf.environ) | {"LEGO_DISABLE_CNAME_SUPPORT": "true"}
        if conf.flag_value(FIXED_WAIT) is None:
            environ["LEGO_DNS_PROPAGATION_DISABLE_RNS"] = "true"
        flags = []
        for flag in self._extra_flags(order):
            # Every user of the host can read a command line, so pass a secret in an environment
            # variable if this version of lego supports that.
            if flag.name in SECRETS and flag.value and f"${VARIABLES[flag.name]}" in self.flags:
                environ[VARIABLES[flag.name]] = flag.value
            elif flag.name != "--hmac" or self._may_register(order):
                flags.append(flag)
        return run_lego(conf, self._command(order, work, flags), environ, work)

    def _may_register(self, order: Order) -> bool:
        """Return True if lego might have to register a new ACME account during this run.

        The result is False if lego is renewing an existing certificate, or if an account already
        exists at the configured CA.
        """
        conf = self._conf
        # `conf.ca` is empty if the user's wrapper script around lego might choose the CA. An
        # existing account does not count in that case, because it might be at a different CA.
        return not order.starts_from_old_files and not (conf.ca and account_directories(conf))

    def _command(self, order: Order, work: Path, flags: list[Flag]) -> list[str]:
        conf = self._conf
        shared = ["--accept-tos", "--email", conf.email, "--path", str(work), "--dns", "exec"]
        if conf.server:
            shared += ["--server", conf.server]
        for domain in conf.domains:
            shared += ["--domains", domain]
        if self._is_version_5:
            words = [flag.word(self.flags) for flag in flags]
            return [conf.lego, "run", *shared, *self._renewal_flags(order), *words]

        # Without --filename, lego before 4.25 names the files after the old certificate's common
        # name.
        shared += ["--filename", conf.stem]
        action = "renew" if order.starts_from_old_files else "run"
        after = self._renewal_flags(order) if action == "renew" else []
        # lego 4 takes global flags before the subcommand, and other flags after it. A flag that
        # belongs only to the other subcommand is left out.
        for flag in flags:
            if flag.name in self._flags[action]:
                after.append(flag.word(self.flags))
            elif flag.name not in self._flags["run"] | self._flags["renew"]:
                shared.append(flag.word(self.flags))
        return [conf.lego, *shared, action, *after]

    def _extra_flags(self, order: Order) -> list[Flag]:
        """Return the user's flags for lego, plus the flags that the certificate request needs."""
        conf = self._conf
        unused = [*MANAGED_FLAGS, *(name for name in OPTIONAL if name not in self.flags)]
        flags = [flag for flag in conf.flags if flag.name not in unused]
        if order.key_type and conf.flag_value("--key-type") is None:
            flags.append(Flag("--key-type", order.key_type))
        # `lego-freens` has already checked every authoritative name server. lego's own check would
        # fail if one of those servers does not answer.
        if (
            conf.flag_value(FIXED_WAIT) is None
            and conf.flag_value(DISABLE_PROPAGATION_CHECK) is None
        ):
            flags.append(Flag(DISABLE_PROPAGATION_CHECK))
        # At a quieter level, lego 5 would hide the order's progress and any DNS warnings.
        log_level = conf.flag_value("--log.level") or conf.environ.get("LEGO_LOG_LEVEL", "")
        if "--log.level" in self.flags and log_level.lower() != "debug":
            flags.append(Flag("--log.level", "info"))
        flags += [Flag(f"--{name}") for name in order.extra_formats.formats]
        if "pfx" in order.extra_formats.formats:
            flags.append(Flag("--pfx.pass", conf.pfx_password))
            if "--pfx.format" in self.flags:
                flags.append(Flag("--pfx.format", order.extra_formats.pfx_format))
        return flags

    def _renewal_flags(self, order: Order) -> list[str]:
        """Return the flags that tell lego when to renew.

        Normally, the flags make lego renew now. If this run is only an ARI check (RFC 9773), they
        make lego renew only if the CA asks for an early renewal.
        """
        flags = ["--no-random-sleep"]  # The timer and the cron job have their own random delay.
        if order.need is Need.ARI_CHECK:
            # Do not pass --force-cert-domains here. If the CA has added a domain to the
            # certificate, that flag would make lego order again.
            return [*flags, "--renew-days=0" if self._is_version_5 else "--days=0"]
        if self._is_version_5 or "--force-cert-domains" in self.flags:
            flags.append("--force-cert-domains")
        flags.append("--renew-force" if self._is_version_5 else "--days=99999")
        if order.need is Need.NEW and (self._is_version_5 or "--ari-disable" in self.flags):
            flags.append("--ari-disable")
        return flags


@memoized
def _known_flags(lego: str, environ: frozenset[tuple[str, str]], *action: str) -> set[str]:
    """Run `lego --help` to find out which features the installed lego supports.

    Return a set that contains the following words from the help text:

    - Flags, such as "--pem".
    - Environment variables, such as "$LEGO_PFX".
    - Values for the --pfx.format flag, such as "SHA256".

    `environ` is the environment for the lego process. `action` is an optional subcommand: with
    "run", the command is `lego run --help`.
    """
    command = [lego, *action, "--help"]
    try:
        usage = subprocess.run(
            command,
            # lego creates its data directory even for --help, so give it a directory that exists.
            env=without_flags(dict(environ)) | {"LEGO_PATH": "/"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=HELP_SECONDS,
        )
    except OSError as error:
        remedy = "Install lego, or set LEGO in the config file to the path of the lego program."
        raise FreensError(f"Cannot run {lego}: {error.strerror}.", remedy) from None
    except subprocess.TimeoutExpired:
        raise FreensError(
            f"The command `{shlex.join(command)}` did not finish in {HELP_SECONDS} seconds.",
            "Check that LEGO in the config file is the path of a working lego program.",
        ) from None
    flags = set(re.findall(r"--[\w.-]+|\$LEGO_\w+|\b(?:DES|SHA256|PBMAC1)\b", usage.stdout))
    if not flags:
        problem = f"The program {lego} did not print lego's help text, so it may be broken."
        raise FreensError(problem, "To see what it prints, run:", (), [shlex.join(command)])
    return flags
