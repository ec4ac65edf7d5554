"""Ways to damage a folder. Each takes the host's own folder."""

import re
import shutil

CONF = "etc/renewal/lab.conf"
CLI_INI = ".config/letsencrypt/cli.ini"


def one(pattern, root):
    [path] = root.glob(pattern)
    return path


def remove(pattern):
    def damage(root):
        path = one(pattern, root)
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    return damage


def write(pattern, text):
    return lambda root: one(pattern, root).write_text(text)


def edit(old, new, name=CONF):
    def damage(root):
        text, count = re.subn(old, new, (root / name).read_text(), flags=re.MULTILINE)
        assert count
        (root / name).write_text(text)

    return damage


def option(line):
    def damage(root):
        path = root / CONF
        text = re.sub(rf"(?m)^{line.split()[0]} =.*\n", "", path.read_text())
        path.write_text(text.replace("[renewalparams]\n", f"[renewalparams]\n{line}\n"))

    return damage


def cli_ini(text):
    def damage(root):
        (root / CLI_INI).parent.mkdir(parents=True)
        (root / CLI_INI).write_text(text.replace("@", str(root)) + "\n")

    return damage


def both(*damages):
    return lambda root: [damage(root) for damage in damages]


def plain_files(root):
    for link in root.glob("etc/live/lab/*.pem"):
        content = link.read_bytes()
        link.unlink()
        link.write_bytes(content)


def setting(line):
    return edit(r"\Z", f"{line}\n", "lego.conf")


def rename_over(root):
    """Leave the certificate as `mv live/lab-0001 live/lab` would: its links lead elsewhere."""
    shutil.copytree(root / "etc/archive/lab", root / "etc/archive/lab-0001")
    for link in root.glob("etc/live/lab/*.pem"):
        target = str(link.readlink()).replace("/lab/", "/lab-0001/")
        link.unlink()
        link.symlink_to(target)


def use_cloudflare(root):
    option("authenticator = dns-cloudflare")(root)
    edit(r"^dns_freens_.*", "dns_cloudflare_credentials = /root/cloudflare.ini")(root)
