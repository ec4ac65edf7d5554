"""Imports run one way, and each is declared."""

import ast
import configparser
import graphlib
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

SHARED = "certbot_dns_freens.freens"
# From the bottom up. A module may import from its own layer, and from those before it.
LAYERS = [
    ["errors", "names", "records", "dns_facts", "wildcards"],
    ["diagnosis"],
    ["deadline", "threads", "settings"],
    ["http", "api"],
    ["dns_query", "dns_client", "polling"],
    ["connection", "dead_end_facts"],
    ["placement"],
    ["preflight", "writes", "propagation"],
    ["solver"],
]


def read_imports():
    """Map each of our modules to the modules that it imports."""
    paths = [*Path("certbot_dns_freens").rglob("*.py"), *Path("lego_exec").rglob("*.py")]
    names = {path: ".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths}
    graph = {name: set() for name in names.values()}
    for path, name in names.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                source = resolve_name(relative, ".".join(path.parts[:-1]))
                for alias in node.names:
                    submodule = f"{source}.{alias.name}"
                    graph[name].add(submodule if submodule in graph else source)
    return graph


IMPORTS = read_imports()


def layer_of(module):
    for number, layer in enumerate(LAYERS):
        if any(f"{module}.".startswith(f"{SHARED}.{part}.") for part in layer):
            return number
    raise AssertionError(f"{module} is in no layer")


def test_there_is_no_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) > len(IMPORTS)


@pytest.mark.parametrize("module", [name for name in IMPORTS if name.startswith(f"{SHARED}.")])
def test_the_shared_module_imports_only_downwards(module):
    ours = IMPORTS[module] & IMPORTS.keys() - {"certbot_dns_freens"}  # that has only the version
    assert [name for name in ours if layer_of(name) > layer_of(module)] == []


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs sys.stdlib_module_names")
def test_each_package_that_is_imported_is_declared():
    setup = configparser.ConfigParser()
    setup.read("setup.cfg")
    lines = setup["options"]["install_requires"] + setup["options.extras_require"]["relay"]
    declared = {line.split(">")[0].split(".")[0] for line in lines.split()}
    packages = {name.split(".")[0] for names in IMPORTS.values() for name in names}
    foreign = packages - sys.stdlib_module_names - IMPORTS.keys()
    assert {"dnspython" if name == "dns" else name for name in foreign} == declared


def test_only_the_plugin_imports_certbot_and_none_of_it_is_private():
    users = {name for name, imported in IMPORTS.items() for each in imported if is_certbots(each)}
    assert users == {"certbot_dns_freens.authenticator"}
    assert [name for name in IMPORTS[users.pop()] if "._" in name] == []


def is_certbots(module):
    return module.partition(".")[0] in ("certbot", "acme")
