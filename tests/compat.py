"""`make compat`: the end-to-end tests on each certbot and lego in use, and on Traefik.

Arguments pick rows, and --full runs all that applies to each.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TOOLS = Path(".tools/compat").absolute()
OLD = "josepy==1.15.0 pyOpenSSL==23.1.1 cryptography==38.0.4"  # the last is Debian 12's
OLDER = f"{OLD} setuptools==80.8.0"
CERTBOT_TESTS = [
    "tests/e2e/certbot",
    "tests/e2e/status/test_agreement_with_clients.py",
    "tests/e2e/status/test_suggested_fixes.py",
]
LEGO_TESTS = ["tests/e2e", "tests/relay", "-k", "lego"]
PEBBLE_WITH_ARI = "2.10"
DEBIAN_TESTS = [
    *CERTBOT_TESTS,
    "tests/relay/test_failure_recovery.py",  # Debian 12's versions run relays
    "tests/e2e/lego_renew/test_file_ownership.py",
    "tests/e2e/lego_renew/test_pem_and_pfx_files.py",
]
ALL_TESTS = ["tests/e2e", "tests/unit/test_usage.py"]
# Without --full, a row runs only the tests that are marked as depending on its versions.
MARKS = {
    "certbot-1.12.0": "on_each_certbot or on_old_libraries",
    "certbot-2.1.0": "on_each_certbot or on_old_libraries",
}

CERTBOTS = {
    "1.12.0": ("3.9", f"dnspython==2.0.0 requests==2.25.1 {OLDER}", ALL_TESTS),
    "1.21.0": ("3.10", f"dnspython==2.1.0 requests==2.25.1 {OLDER}", CERTBOT_TESTS),
    "2.1.0": ("3.11", f"dnspython==2.3.0 requests==2.28.1 cheroot==9.0.0 {OLDER}", DEBIAN_TESTS),
    "2.9.0": ("3.12", f"dnspython==2.6.1 requests==2.31.0 {OLD}", CERTBOT_TESTS),
    "newest": ("3.13", "", CERTBOT_TESTS),
}


class NotRun(Exception):
    pass


def output_of(*command):
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise NotRun(run.stderr.strip().rpartition("\n")[2])
    return run.stdout.strip()


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in [
        *pyenv.glob(f"versions/{version}.*/bin/python"),
        shutil.which(f"python{version}"),
    ]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    raise NotRun(f"no Python {version} in pyenv or on PATH")


def certbot_row(version):
    python, pins, tests = CERTBOTS[version]
    venv = TOOLS / f"certbot-{version}"
    wanted = "certbot" if version == "newest" else f"certbot=={version} acme=={version}"
    install = [venv / "bin/pip", "install", "-q", "--no-compile", *wanted.split(), *pins.split()]
    stamp = venv / "pins"
    if version == "newest" or not stamp.exists() or stamp.read_text() != f"{python} {pins}":
        output_of(find_python(python), "-m", "venv", "--clear", venv)
        output_of(*install)
        stamp.write_text(f"{python} {pins}")
    else:
        output_of(venv / "bin/pip", "uninstall", "--yes", "certbot-dns-freens")
    # From here on, a failure is this project's fault. The pins are repeated, so that the minimum
    # versions in setup.cfg cannot upgrade those packages.
    subprocess.run([*install, *TOOLS.glob("wheel/*.whl")], check=True, stderr=subprocess.STDOUT)
    found = output_of(venv / "bin/certbot", "--version")
    return f"{found} on Python {python}", {"PRODUCT_BIN": str(venv / "bin")}, tests


def lego_row(version):
    if version == "5":
        lego = os.environ.get("LEGO")
        if not lego or "version 5" not in output_of(lego, "--version").replace("v5", "5"):
            raise NotRun("Debian does not have it; set LEGO=/path/to/lego")
        return lego, {}, LEGO_TESTS
    lego = debian_program("lego", version, "trixie-backports")  # `make test` has Debian 12's 4.9
    pebble = debian_program("pebble", PEBBLE_WITH_ARI, "forky")
    found = f"lego {version} with Pebble {PEBBLE_WITH_ARI}"
    return found, {"LEGO": lego, "PEBBLE": pebble}, LEGO_TESTS


def debian_program(package, version, suite):
    target = TOOLS / f"{package}-{version}"
    changelog = target / f"usr/share/doc/{package}/changelog.Debian.gz"
    if not changelog.exists():
        output_of("tests/lab/unpack-debs", target, "--suite", suite, package)
    # Some builds call themselves "dev", so the version is read from the package.
    found = output_of("zcat", changelog).split()[1].strip("()")
    if not found.startswith(f"{version}."):
        shutil.rmtree(target)
        raise NotRun(f"{suite} now has {package} {found}")
    return str(target / "usr/bin" / package)


def traefik_row(_):
    target = TOOLS / "traefik"
    if not shutil.which("micromamba"):
        raise NotRun("it comes from conda-forge, which requires micromamba")
    output_of("micromamba", "create", "-q", "-y", "-p", target, "-c", "conda-forge", "traefik")
    program = target / "bin/traefik"
    found = f"Traefik {output_of(program, 'version').split()[1]}"
    return found, {"TRAEFIK": str(program)}, ["tests/relay/test_traefik.py"]


def run_row(row, prepare, version, *, full):
    try:
        found, environment, tests = prepare(version)
    except NotRun as reason:
        return f"not run  {reason}"
    marks = MARKS.get(row, f"on_each_{row.partition('-')[0]}")
    workers = "6" if row.startswith("lego") else "2"  # lego mostly sleeps
    choice = [] if full else ["-n", workers, "-m", marks]
    # CI=true: a row whose tests all skipped must not count as passed.
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--basetemp={TOOLS}/tmp-{row}", *choice, *tests],
        env={**os.environ, **environment, "CI": "true"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(f"\n== {row}\n{run.stdout}", flush=True)
    return f"{'FAILED' if run.returncode else 'passed':9}{found}"


def main(arguments):
    # The rows that mostly wait start first, so that they overlap with those that use the CPU.
    rows = {f"lego-{version}": (lego_row, version) for version in ("4.35", "5")}
    rows["traefik"] = (traefik_row, "newest")
    rows |= {f"certbot-{version}": (certbot_row, version) for version in CERTBOTS}
    full = "--full" in arguments
    chosen = [each for each in arguments if each != "--full"] or list(rows)
    if unknown := set(chosen) - rows.keys():
        sys.exit(f"No such row: {', '.join(unknown)}. The rows are {', '.join(rows)}.")
    shutil.rmtree(TOOLS / "wheel", ignore_errors=True)
    output_of(sys.executable, "-m", "build", "--outdir", TOOLS / "wheel")
    with ThreadPoolExecutor(1 if full else 4) as pool:
        outcomes = pool.map(lambda row: run_row(row, *rows[row], full=full), chosen)
        results = dict(zip(chosen, outcomes))
    print("".join(f"\n{row:16}{result}" for row, result in results.items()))
    verdicts = {result.split()[0] for result in results.values()}
    return int("FAILED" in verdicts or "passed" not in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
