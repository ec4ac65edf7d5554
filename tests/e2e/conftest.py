"""Fixtures for the end-to-end tests."""

import os
import shutil

import pytest


def server_block(listen, names, chain, key):
    return (
        f"server {{ listen {listen} ssl; server_name {names}; "
        f"ssl_certificate {chain}; ssl_certificate_key {key}; }}"
    )


@pytest.fixture
def nginx(host):
    def start(*sites):
        """Start nginx. Each site is a server block, or (listen, server_name, chain, key)."""
        blocks = "".join(each if isinstance(each, str) else server_block(*each) for each in sites)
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
