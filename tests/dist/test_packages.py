"""Check the contents of the packages that `make dist` builds."""

import re
import subprocess
import zipfile
from pathlib import Path

from ..lab.host import BIN


def test_pyz_is_pure_python_supports_3_9_and_includes_all_licences():
    pyz = zipfile.ZipFile("dist/lego-freens.pyz")
    names = pyz.namelist()
    for name in (name for name in names if name.endswith("/METADATA")):
        minimum = re.search(
            r"^Requires-Python: >= ?3\.(\d+)", pyz.read(name).decode(), re.MULTILINE
        )
        assert int(minimum[1]) <= 9, name
    assert [name for name in names if name.endswith((".so", ".pyd", ".pyc"))] == []
    licensed = {name.split("-")[0] for name in names if re.search(r"\.dist-info/.*LICEN", name)}
    assert licensed == {name.split("-")[0] for name in names if name.endswith("/METADATA")}
    assert {"requests", "dnspython", "certbot_dns_freens"} <= licensed
    assert "certbot" not in licensed


def test_debian_man_pages_list_every_flag_of_every_command(tmp_path):
    [package] = Path("dist").glob("*.deb")
    subprocess.run(["dpkg", "--extract", package, tmp_path], check=True)
    commands = ["check", "status", "sweep", "certbot-hook", "grant", "revoke", "serve"]
    lines = [
        ["freens-acme", each] for each in [*commands, "rotate", "grants", "records", "set", "unset"]
    ]
    for program, *command in [*lines, ["lego-freens"], ["lego-renew"]]:
        path = tmp_path / f"usr/share/man/man1/{program}.1.gz"
        page = subprocess.check_output(["zcat", path], text=True).replace("\\-", "-")
        usage = subprocess.check_output([BIN / program, *command, "--help"], text=True)
        assert f"usage: {' '.join([program, *command])} " in page
        assert [flag for flag in re.findall(r"--\w+", usage) if flag not in page] == []
