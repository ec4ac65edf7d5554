"""Imports run one way."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

SHARED = "certbot_dns_freens.freens"


def imports_under(folder):
    for path in Path(folder).rglob("*.py"):
        package = ".".join(path.parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield package, resolve_name("." * node.level + (node.module or ""), package)


def test_commands_use_only_the_shared_modules_face():
    used = {
        module
        for folder in ("certbot_dns_freens", "lego_exec")
        for package, module in imports_under(folder)
        if module.startswith(SHARED) and not package.startswith(SHARED)
    }
    assert used == {SHARED, f"{SHARED}.face"}


@pytest.mark.parametrize(
    ("part", "banned"),
    [
        ("service", {"lookup", "diagnosis", "placement", "session"}),
        ("lookup", {"service", "diagnosis", "placement", "session"}),
        ("diagnosis", {"authority", "propagation", "https", "writer", "placement", "session"}),
    ],
)
def test_each_side_keeps_to_itself(part, banned):
    modules = [module for _, module in imports_under(f"certbot_dns_freens/freens/{part}")]
    assert modules
    assert [module for module in modules if banned & set(module.split("."))] == []
