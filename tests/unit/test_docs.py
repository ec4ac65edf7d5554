"""Check that links to the manual resolve, and that the manual quotes real messages."""

import ast
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

from ..dist.recipes import sections

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
SOURCES = sorted([*Path("certbot_dns_freens").rglob("*.py"), *Path("lego_exec").rglob("*.py")])
PACKAGING = sorted(path for path in Path("packaging").rglob("*") if path.is_file())
TROUBLESHOOTING = "docs/troubleshooting.md"
# Other programs print the messages under this heading, so they are not in our source.
OTHER_PROGRAMS = "Messages from certbot, lego, Python or the CA"


def without_code_blocks(text):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", text)


def anchors_in(text):
    """Return the anchors that GitHub creates for the headings of a Markdown text."""
    counts = Counter()
    anchors = set()
    for heading in re.findall(r"(?m)^#{1,6} +(.*?) *$", without_code_blocks(text)):
        title = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{counts[anchor]}" if counts[anchor] else anchor)
        counts[anchor] += 1
    return anchors


def relative_links_in(text):
    """Return the targets of the links in a Markdown text, except for absolute URLs."""
    targets = re.findall(r"\]\(([^)\s]+)", without_code_blocks(text))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def resolves(link, page):
    """Return True if the file and the anchor exist for a link that appears in the file `page`."""
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target.read_text()))


def strings_in(path):
    """Yield the string literals of a Python file, except for docstrings.

    A literal that is split over several lines is yielded as one string. In an f-string, each
    replacement field becomes `{}`.
    """
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if node in docstrings:
            continue
        if isinstance(node, ast.JoinedStr):
            parts = (part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            yield "".join(parts)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


@pytest.fixture(scope="module")
def source_strings():
    return [string for path in SOURCES for string in strings_in(path)]


def quoted_messages():
    """Return the messages of this project in the first column of the troubleshooting tables."""
    messages = []
    for heading, text in sections(TROUBLESHOOTING).items():
        if heading != OTHER_PROGRAMS:
            for first_cell in re.findall(r"(?m)^\| (?!Message \|)(.*?) \|", text):
                # A cell without backticks is checked whole, so that no row is skipped.
                messages += re.findall(r"`(.+?)`", first_cell) or [first_cell]
    return messages


def test_anchors_are_derived_from_headings_as_on_github():
    text = "# What `status.ini` does\n## From `--manual`, or not\n## Ключ\n## Ключ\n```\n# no\n```"
    assert anchors_in(text) == {"what-statusini-does", "from---manual-or-not", "ключ", "ключ-1"}


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_relative_links_in_page_resolve(page):
    links = relative_links_in(page.read_text())
    assert [link for link in links if not resolves(link, page)] == []


def test_links_to_manual_in_messages_and_packaging_resolve(source_strings):
    texts = [*source_strings, *(path.read_text(errors="replace") for path in PACKAGING)]
    links = re.findall(r"\bdocs/[\w.-]+\.md(?:#[\w-]+)?", "\n".join(texts))
    assert any("#" in link for link in links)
    assert [link for link in links if not resolves(link, Path("README.md"))] == []


def test_messages_quoted_in_troubleshooting_occur_in_source(source_strings):
    """In a quoted message, `...` stands for a part that varies."""

    def occurs(message):
        pattern = re.compile(".+".join(map(re.escape, message.split("..."))))
        return any(map(pattern.search, source_strings))

    messages = quoted_messages()
    assert messages
    assert [message for message in messages if not occurs(message)] == []
