"""Ways to damage certbot's and lego's files.

A "damage" is a function that takes the test host's directory, and changes the files in it.
"""

import re
import shutil

CONF = "etc/renewal/lab.conf"
CLI_INI = ".config/letsencrypt/cli.ini"


def only_match(pattern, root):
    [path] = root.glob(pattern)
    return path


def remove(pattern):
    def damage(root):
        path = only_match(pattern, root)
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    return damage


def write(pattern, text):
    return lambda root: only_match(pattern, root).write_text(text)


def edit(old, new, name=CONF):
    def damage(root):
        text, count = re.subn(old, new, (root / name).read_text(), flags=re.MULTILINE)
        assert count
        (root / name).write_text(text)

    return damage


def option(line):
    """Return a damage that sets an option in certbot's renewal configuration file."""

    def damage(root):
        path = root / CONF
        text = re.sub(rf"(?m)^{line.split()[0]} =.*\n", "", path.read_text())
        path.write_text(text.replace("[renewalparams]\n", f"[renewalparams]\n{line}\n"))

    return damage


def cli_ini(text):
    """Return a damage that writes cli.ini. In `text`, "@" stands for the host's directory."""

    def damage(root):
        (root / CLI_INI).parent.mkdir(parents=True)
        (root / CLI_INI).write_text(text.replace("@", str(root)) + "\n")

    return damage


def both(*damages):
    """Return a damage that applies all of `damages`. With no arguments, it changes nothing."""
    return lambda root: [damage(root) for damage in damages]


def replace_symlinks_with_files(root):
    for link in root.glob("etc/live/lab/*.pem"):
        content = link.read_bytes()
        link.unlink()
        link.write_bytes(content)


def setting(line):
    """Return a damage that appends a line to lego.conf."""
    return edit(r"\Z", f"{line}\n", "lego.conf")


def point_symlinks_at_other_archive(root):
    """Point the symlinks at another archive directory, as `mv live/lab-0001 live/lab` would."""
    shutil.copytree(root / "etc/archive/lab", root / "etc/archive/lab-0001")
    for link in root.glob("etc/live/lab/*.pem"):
        target = str(link.readlink()).replace("/lab/", "/lab-0001/")
        link.unlink()
        link.symlink_to(target)


def use_cloudflare(root):
    option("authenticator = dns-cloudflare")(root)
    edit(r"^dns_freens_.*", "dns_cloudflare_credentials = /root/cloudflare.ini")(root)
