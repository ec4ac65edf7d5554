"""Finding the programs that a schedule or a hook will start."""

from __future__ import annotations

import functools
import os
import re
import shlex
import subprocess
import sys

# The timer's PATH is not known. These are where ours and certbot's own search look.
USUAL_FOLDERS = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
USUAL_FOLDERS += ["/snap/bin"]
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def search_path() -> str:
    """Return where to look for a program. Our own folder is last: on a snap's host it has a
    certbot that renews nothing.
    """
    return os.pathsep.join([*os.get_exec_path(), *USUAL_FOLDERS, os.path.dirname(sys.argv[0])])


def missing_program(shell_line: str) -> str | None:
    """Return the first command of a line, if the shell would not find it."""
    lexer = shlex.shlex(shell_line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = [word for word in lexer if not ASSIGNMENT.match(word)]
    except ValueError:
        return None
    if not words or re.search(r"[$`(<>{]", words[0]):  # only running it would tell
        return None
    return None if is_program(words[0]) else words[0]


@functools.cache
def is_program(word: str) -> bool:
    if "/" in word:
        path = os.path.expanduser(word)
        return os.path.isfile(path) and _may_run(path)
    question = ["/bin/sh", "-c", 'command -v -- "$0"', word]  # it knows its built-ins too
    answer = subprocess.run(question, env={"PATH": search_path()}, capture_output=True)
    return answer.returncode == 0


def _may_run(path: str) -> bool:
    # Root runs a file that anyone may, although a sandbox may have taken that right from us.
    if os.geteuid() == 0:
        return bool(os.stat(path).st_mode & 0o111)
    return os.access(path, os.X_OK)
