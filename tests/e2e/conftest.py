import os
import shutil

import pytest


@pytest.fixture
def nginx(host):
    def start(*sites):
        """Each site is its `listen`, its `server_name`, its chain and its key."""
        blocks = "".join(
            f"server {{ listen {listen} ssl; server_name {names}; "
            f"ssl_certificate {chain}; ssl_certificate_key {key}; }}"
            for listen, names, chain, key in sites
        )
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {host.directory}/nginx;" for kind in kinds)
        (host.directory / "nginx.conf").write_text(
            f"daemon off; user root; pid nginx.pid; error_log stderr notice; events {{}}"
            f"http {{ access_log off; server_names_hash_bucket_size 128; {paths} {blocks} }}"
        )
        command = [shutil.which("nginx"), "-p", host.directory, "-c", "nginx.conf", "-e", "stderr"]
        process = host.start(*command, env={"LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"]})
        process.await_output("start worker process ")
        return process

    return start
