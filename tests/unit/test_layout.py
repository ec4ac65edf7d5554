"""Check that imports have no cycles, follow the layers, and are declared in setup.cfg."""

import ast
import configparser
import graphlib
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

SHARED = "certbot_dns_freens.freens"
# The lowest layer comes first. A module may import from its own layer and from lower layers.
LAYERS = [
    ["errors", "names", "records", "dns_facts", "wildcards"],
    ["diagnosis"],
    ["deadline", "threads", "settings"],
    ["http", "api"],
    ["dns_query", "dns_client", "polling"],
    ["connection", "misplaced_facts"],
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
    raise AssertionError(f"{module} is not listed in LAYERS")


def test_imports_have_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) > len(IMPORTS)


@pytest.mark.parametrize("module", [name for name in IMPORTS if name.startswith(f"{SHARED}.")])
def test_freens_module_does_not_import_from_higher_layer(module):
    # The top-level package is allowed, because it holds only the version number.
    ours = IMPORTS[module] & IMPORTS.keys() - {"certbot_dns_freens"}
    assert [name for name in ours if layer_of(name) > layer_of(module)] == []


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs sys.stdlib_module_names")
def test_imported_packages_match_dependencies_in_setup_cfg():
    setup = configparser.ConfigParser()
    setup.read("setup.cfg")
    lines = setup["options"]["install_requires"] + setup["options.extras_require"]["relay"]
    declared = {line.split(">")[0].split(".")[0] for line in lines.split()}
    packages = {name.split(".")[0] for names in IMPORTS.values() for name in names}
    foreign = packages - sys.stdlib_module_names - IMPORTS.keys()
    assert {"dnspython" if name == "dns" else name for name in foreign} == declared


def test_only_plugin_imports_certbot_and_uses_no_private_module():
    users = {
        name for name, imported in IMPORTS.items() for each in imported if is_certbot_module(each)
    }
    assert users == {"certbot_dns_freens.authenticator"}
    assert [name for name in IMPORTS[users.pop()] if "._" in name] == []


def is_certbot_module(module):
    return module.partition(".")[0] in ("certbot", "acme")
