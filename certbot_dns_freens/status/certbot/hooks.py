"""Check a certificate's certbot hooks: manual auth, manual cleanup, pre, post and deploy."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ...freens.diagnosis.findings import Finding, failure, warning
from ...freens.errors import FreensError
from ..executables import ASSIGNMENT, is_program, missing_program
from .lineage import Lineage

HOOKS = {"renew_hook": "deploy", "deploy_hook": "deploy", "pre_hook": "pre", "post_hook": "post"}


def read_hook_settings(line: str) -> tuple[str | None, dict[str, str]]:
    """Extract the --credentials value and the environment variables from a hook's command line.

    For example, "env A=1 freens-acme certbot-hook --credentials /etc/key.ini auth" gives
    `("/etc/key.ini", {"A": "1"})`.
    """
    words = hook_words(line)
    credentials = None
    for word, following in zip(words, [*words[1:], ""]):
        flag, equals, value = word.partition("=")
        if flag.startswith("--c") and "--credentials".startswith(flag):
            credentials = value if equals else following
    return credentials, dict(word.split("=", 1) for word in words if ASSIGNMENT.match(word))


def check_hook_programs(lineage: Lineage) -> None:
    """Raise `FreensError` if certbot cannot run the manual auth hook or the manual cleanup hook.

    certbot rejects a hook unless the first word of its command is an executable program.
    """
    for name in ("manual_auth_hook", "manual_cleanup_hook"):
        line = lineage.option(name)
        where = f"{name} in {lineage.source(name)}"
        programs = [word for word in hook_words(line) if word.endswith("freens-acme")]
        if not ASSIGNMENT.match(line):
            programs += line.split()[:1]
        elif not lineage.is_on("disable_hook_validation"):
            problem = (
                f"The option {where} starts with a variable assignment, but certbot requires "
                "a hook to start with a program."
            )
            raise FreensError(problem, "Put `env` before the assignment.")
        for program in programs:
            if not is_program(program):
                shown = program.partition("=")[0]  # An assigned value may be the API key.
                problem = (
                    f"The program {shown}, set by {where}, was not found or is not executable."
                )
                raise FreensError(problem, f"Correct the program's path in {name}.")


def hook_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        problem = (
            "The command in certbot's manual_auth_hook or manual_cleanup_hook option has an "
            "unclosed quote."
        )
        remedy = (
            "Correct the command in the certificate's renewal configuration file or in cli.ini."
        )
        raise FreensError(problem, remedy) from None


def check_hooks(lineage: Lineage) -> Iterator[Finding]:
    """Yield a finding for each pre, post or deploy hook whose program cannot be run."""
    for name, kind in HOOKS.items():
        if program := missing_program(lineage.option(name)):
            problem = f"The {kind} hook {program} was not found or is not executable."
            # If the hook is set in cli.ini, certbot refuses to start. If it is set in the renewal
            # configuration file, certbot only logs the error.
            make_finding = failure if name in lineage.overrides else warning
            remedy = f"Restore the program, or correct the hook in {lineage.source(name)}."
            yield lineage.mark_if_shared(name, make_finding("hook", problem, remedy))
