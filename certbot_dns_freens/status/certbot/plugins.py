"""Check that a certificate's authenticator and installer plugins are installed in certbot."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ...freens.diagnosis.findings import Finding, failure, notice, warning
from ..description import HostFinding
from .commands import switch_to_freens_commands
from .lineage import PLUGIN, Lineage
from .plugin_query import Certbot


def check_plugins(lineage: Lineage, certbot: Certbot) -> Iterator[Finding]:
    authenticator = lineage.authenticator
    installer = lineage.option("installer").rpartition(":")[2] or "null"
    if certbot.startup_error:
        yield HostFinding("failure", "renewal", certbot.startup_error)
    elif certbot.has_plugin(authenticator) is False:
        problem = (
            f"{certbot.program} cannot load the plugin {authenticator}, so it cannot renew the "
            "certificate."
        )
        remedy = (
            "Install the plugin for this certbot. Or, to renew the certificate through FreeNS "
            "from now on, run:"
        )
        if authenticator == PLUGIN:
            remedy = "To make certbot use the freens-acme hooks instead of the plugin, run:"
        commands = switch_to_freens_commands(lineage, certbot)
        yield failure("renewal", problem, remedy, commands=commands)
    elif authenticator == "manual" and not lineage.option("manual_auth_hook"):
        problem = (
            "The certificate was issued with --manual and no --manual-auth-hook, so certbot "
            "cannot renew it automatically."
        )
        remedy = "To renew the certificate through FreeNS from now on, run:"
        commands = switch_to_freens_commands(lineage, certbot)
        yield warning("renewal", problem, remedy, commands=commands)
    elif certbot.has_plugin(installer) is False:
        problem = (
            f'This certificate uses the installer plugin "{installer}", which is not installed, '
            "so certbot will not reload the server after a renewal."
        )
        remedy = (
            "Install the plugin for certbot, or correct the installer option in "
            f"{lineage.source('installer')}."
        )
        yield warning("hook", problem, remedy)
    elif None in (certbot.has_plugin(authenticator), certbot.has_plugin(installer)):
        problem = (
            f"Cannot check that {certbot.program} has the plugins that the certificate needs, "
            "because certbot was not found or did not list its plugins."
        )
        command = shlex.join([certbot.program, "plugins"])
        yield notice("renewal", problem, "To list the plugins yourself, run:", commands=[command])
