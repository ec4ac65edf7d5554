"""Check that the undocumented library interfaces that this project uses still exist.

If a library upgrade removes one of them, these tests show the cause directly.
"""

import pytest

pytestmark = pytest.mark.on_old_libraries


def test_cheroot_has_the_methods_that_the_relay_overrides():
    server = pytest.importorskip("cheroot.server")
    for owner, names in {
        server.HTTPRequest: ["parse_request", "read_request_headers", "simple_response"],
        server.HTTPConnection: ["RequestHandlerClass", "communicate"],
        server.HTTPServer: ["ConnectionClass", "process_conn", "keep_alive_conn_limit"],
    }.items():
        assert [name for name in names if not hasattr(owner, name)] == []
