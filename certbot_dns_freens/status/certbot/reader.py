"""Read certbot's certificates, and check that certbot will be able to renew them.

A certificate is "managed" if a renewal configuration file (`renewal/NAME.conf`) refers to it. Any
other certificate in `live/` is "unmanaged": certbot will not renew it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...certificate import (
    Certificate,
    is_lets_encrypt_server,
    is_staging_server,
    read_any_certificate,
    try_read_certificate,
)
from ...files import real_path
from ...freens.diagnosis.findings import Finding, failure, from_error, warning
from ...freens.errors import Diagnosis, FreensError, NotPermitted
from ..description import CertificateDescription, RenewalSettings, host_finding
from ..reading import FindingCollector, read_unmanaged
from .account import account_url
from .commands import (
    delete_command,
    disable_renewal_file_command,
    new_account_commands,
    production_commands,
    recreate_renewal_file_commands,
    renew_command,
)
from .hooks import check_hook_programs, check_hooks, read_hook_settings
from .layout import Layout, is_symlink_into
from .lineage import PLUGIN, Lineage, as_text, cli_files, read_overrides
from .links import check_files, check_links
from .options import check_common_options, check_options, check_server, with_renewal_window
from .plugin_query import Certbot, query_certbot
from .plugins import check_plugins

RECREATE_ADVICE = (
    "Or run the commands below, which recreate the file and renew the certificate through "
    "FreeNS. The new file is incomplete until the last command succeeds. If your CA is not Let's "
    "Encrypt, add --server URL to the last command."
)


def read_certbot_certificates(directory: Path) -> list[CertificateDescription]:
    """Return a description of every certificate in certbot's configuration directory.

    If the directory or a cli.ini file cannot be read, the result has only one item, which holds the
    error instead of a certificate.
    """
    collector = FindingCollector()
    with collector.catch_errors():
        return _read_directory(directory)
    findings = tuple(map(host_finding, collector.findings))
    return [CertificateDescription("certbot", directory.name, str(directory), findings=findings)]


def _read_directory(directory: Path) -> list[CertificateDescription]:
    live, renewal = directory / "live", directory / "renewal"
    live_directories = sorted(live.iterdir()) if live.exists() else []
    paths = sorted(renewal.iterdir()) if renewal.exists() or not live_directories else []
    ini_files = cli_files(directory)
    overrides = read_overrides(ini_files)
    with ThreadPoolExecutor() as pool:
        # certbot is slow to start, so let it run while the files are being read.
        query = pool.submit(query_certbot, ini_files)
        lineages, errors = {}, {}
        for path in (path for path in paths if path.match("[!.]*.conf")):
            try:
                lineages[path] = Lineage(directory, path, overrides)
            except FreensError as error:
                errors[path] = error
        certs = {path: lineage.file("cert") for path, lineage in lineages.items()}
        certs |= {path: _certificate_path(live / path.stem) for path in errors}
        layout = Layout(directory, certs)
        described = {
            each: _describe(each, layout) for each in _one_lineage_per_certificate(lineages, layout)
        }
    certbot = query.result()
    descriptions = [
        replace(each, findings=(*each.findings, *check_plugins(lineage, certbot)))
        for lineage, each in described.items()
    ]
    descriptions += [_describe_unreadable(*each, layout, certbot) for each in errors.items()]
    descriptions.sort(key=lambda each: each.source)
    return descriptions + list(
        _describe_unmanaged(live_directories, lineages.values(), layout, certbot)
    )


def _certificate_path(live_directory: Path) -> Path:
    """Return the path of cert.pem in a directory, or of fullchain.pem if only that file exists."""
    cert, fullchain = live_directory / "cert.pem", live_directory / "fullchain.pem"
    return fullchain if os.path.exists(fullchain) and not os.path.exists(cert) else cert


def _one_lineage_per_certificate(
    lineages: dict[Path, Lineage], layout: Layout
) -> Iterator[Lineage]:
    """Yield one renewal configuration for each certificate.

    Several files can refer to the same certificate, such as site.conf and its backup site-old.conf.
    The nested function `rank` chooses between them.
    """

    def rank(lineage: Lineage) -> tuple[bool, bool, bool, bool]:
        # The lowest rank wins. The preferences are, most important first:
        # 1. cert.pem in the live directory is a symlink into the archive directory.
        # 2. The live directory is not itself a symlink.
        # 3. The certificate is renewed through FreeNS.
        # 4. The file is named after the live directory, such as site.conf for `live/site/`.
        cert = lineage.file("cert")
        return (
            not is_symlink_into(cert, lineage.archive),
            os.path.islink(cert.parent),
            not _uses_freens(lineage.authenticator, lineage.option("manual_auth_hook")),
            lineage.path.stem != cert.parent.name,
        )

    for paths in layout.renewal_files.values():
        readable = [lineages[path] for path in paths if path in lineages]
        if len(readable) > 1:
            readable.sort(key=rank)
        yield from readable[:1]


def _describe_unreadable(
    path: Path, error: FreensError, layout: Layout, certbot: Certbot
) -> CertificateDescription:
    """Describe a certificate whose renewal configuration file, `path`, could not be read."""
    command = renew_command(layout.directory, path.stem)
    description = CertificateDescription("certbot", path.stem, str(path), renew_command=command)
    cert = _certificate_path(layout.directory / "live" / path.stem)
    problem = error.diagnosis.problem
    if isinstance(error, NotPermitted):
        return replace(description, findings=(host_finding(from_error("renewal", error)),))
    if len(layout.renewal_files_of(cert)) > 1:
        other = next(each for each in layout.renewal_files_of(cert) if each != path)
        remedy = (
            f"Another renewal configuration file, {other}, refers to the same certificate. If "
            f"{other.name} has the correct settings, disable {path.name} with:"
        )
        finding = failure("renewal", problem, remedy, commands=[disable_renewal_file_command(path)])
        return replace(description, findings=(finding,))
    found = _explain_lost_renewal_file(
        problem, "Restore the file from a backup.", cert, layout, certbot
    )
    return replace(
        description,
        certificate=try_read_certificate(cert),
        findings=(Finding("failure", "renewal", found),),
        delete_commands=(delete_command(layout, cert, layout.directory / "archive" / path.stem),),
        may_be_obsolete=True,
    )


def _describe_unmanaged(
    live_directories: list[Path], lineages: Iterable[Lineage], layout: Layout, certbot: Certbot
) -> Iterator[CertificateDescription]:
    """Describe the certificates in `live/` that no renewal configuration file refers to."""
    paths = [_certificate_path(live_directory) for live_directory in live_directories]
    managed = set(layout.renewal_files)
    if any(path.name == "fullchain.pem" for path in paths):
        managed.update(real_path(lineage.file("fullchain")) for lineage in lineages)
    for path, certificate in read_unmanaged(paths, managed):
        name = path.parent.name
        problem = (
            "certbot will not renew this certificate, because it has no renewal configuration file."
        )
        remedy = (
            "To renew this certificate automatically, restore its renewal configuration file "
            "from a backup."
        )
        yield CertificateDescription(
            "certbot",
            name,
            str(path),
            certificate,
            why_unmanaged=_explain_lost_renewal_file(problem, remedy, path, layout, certbot),
            delete_commands=(delete_command(layout, path, layout.directory / "archive" / name),),
        )


def _explain_lost_renewal_file(
    problem: str, remedy: str, cert: Path, layout: Layout, certbot: Certbot
) -> Diagnosis:
    """Build a message about a missing or damaged renewal configuration file.

    If the file can be recreated safely, the message includes the shell commands that do so.
    """
    # The commands are optional. An unreadable file must not stop the checks of other certificates.
    with suppress(FreensError, OSError):
        if commands := recreate_renewal_file_commands(layout, cert, certbot):
            return Diagnosis(problem, f"{remedy} {RECREATE_ADVICE}", commands=commands)
    return Diagnosis(problem, remedy)


def _describe(lineage: Lineage, layout: Layout) -> CertificateDescription:
    """Check one certbot certificate, and return its description with any problems found."""
    name, cert = lineage.path.stem, lineage.file("cert")
    description = CertificateDescription(
        "certbot",
        name,
        str(lineage.path),
        renew_command=renew_command(lineage.directory, name),
        archive=real_path(cert).parent,
        delete_commands=(delete_command(layout, cert, lineage.archive),),
    )
    collector = FindingCollector()
    if not _uses_freens(lineage.authenticator, lineage.option("manual_auth_hook")):
        description = replace(description, other_authenticator=lineage.authenticator)
        collector.add(*_check_authenticator_override(lineage))
    remedy = (
        "Restore the missing or damaged file from a backup. Or delete the certificate, and then "
        "request it again."
    )
    with collector.catch_errors(remedy, may_be_obsolete=True):
        certificate = with_renewal_window(read_any_certificate(cert), lineage, collector)
        description = replace(description, certificate=certificate)
        collector.add(*check_common_options(lineage, certificate))
        if description.uses_freens:
            renewal = _read_renewal_settings(lineage, certificate, collector)
            description = replace(description, names=certificate.names, renewal=renewal)
        check_files(lineage, certificate)
        collector.add(*check_links(lineage, layout))
    return collector.attach_to(description)


def _uses_freens(authenticator: str, hook: str) -> bool:
    """Return True if certbot uses the dns-freens plugin or `freens-acme certbot-hook`."""
    return authenticator.endswith(PLUGIN) or (authenticator == "manual" and "certbot-hook" in hook)


def _read_renewal_settings(
    lineage: Lineage, certificate: Certificate, collector: FindingCollector
) -> RenewalSettings:
    """Return the CA, ACME account and FreeNS credentials that certbot will use for a renewal.

    Any problems with the certificate's options or hooks are added to `collector`.
    """
    account = credentials = None
    environ: dict[str, str] = {}
    if certificate.is_staging or is_staging_server(lineage.stored_server):
        _add_staging_warning(lineage, collector)
    # If cli.ini selects another CA, that may be the only reason why the account is missing.
    ca_is_overridden = lineage.server != lineage.stored_server
    remedy = "Restore certbot's accounts directory from a backup."
    if ca_is_overridden:
        remedy += " Or renew the certificate with a new ACME account."
    else:
        remedy += " Or, to renew the certificate with a new ACME account, run:"
    with collector.catch_errors(remedy, new_account_commands(lineage), is_shared=ca_is_overridden):
        account = account_url(lineage)
    collector.add(*check_options(lineage, certificate))
    with collector.catch_errors():
        if lineage.authenticator == PLUGIN:
            credentials = lineage.option("dns_freens_credentials") or None
        else:
            credentials, environ = read_hook_settings(lineage.option("manual_auth_hook"))
            check_hook_programs(lineage)
    collector.add(*check_server(lineage), *check_hooks(lineage))
    if lineage.option("autorenew").lower() == "false":
        problem = "certbot will not renew the certificate, because its autorenew option is off."
        remedy = f"Remove the autorenew option from {lineage.source('autorenew')}."
        collector.add(lineage.mark_if_shared("autorenew", warning("renewal", problem, remedy)))
    return RenewalSettings(lineage.server, account, credentials, environ)


def _add_staging_warning(lineage: Lineage, collector: FindingCollector) -> None:
    remedy = "To replace the certificate with one from the production CA, run:"
    commands = production_commands(lineage)
    if not is_lets_encrypt_server(lineage.stored_server):
        remedy, commands = "To switch to the production CA, see docs/another-ca.md.", []
    if "server" in lineage.overrides and is_staging_server(lineage.server):
        remedy = (
            f"First edit {lineage.source('server')}, and remove the option that selects the "
            f"staging CA. {remedy}"
        )
    collector.add_staging_warning(remedy, commands)


def _check_authenticator_override(lineage: Lineage) -> list[Finding]:
    """Return a failure if cli.ini stops a certificate from being renewed through FreeNS.

    This happens when the renewal configuration file selects FreeNS, but cli.ini selects a different
    authenticator or manual auth hook.
    """
    stored = lineage.stored
    if not _uses_freens(as_text(stored["authenticator"]), as_text(stored.get("manual_auth_hook"))):
        return []
    name = "authenticator" if "authenticator" in lineage.overrides else "manual_auth_hook"
    problem = (
        f"The file {lineage.source(name)} makes certbot use the {lineage.authenticator} "
        "authenticator instead of FreeNS."
    )
    remedy = "In that file, remove the option that sets the authenticator or the manual auth hook."
    return [host_finding(failure("renewal", problem, remedy))]
