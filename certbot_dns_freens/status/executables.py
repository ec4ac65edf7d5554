"""Check that certbot, hook scripts and other programs for renewal are installed."""

from __future__ import annotations

import functools
import os
import re
import shlex
import subprocess
import sys

# The PATH of the timer or cron job is unknown. These are the directories that this project's timer
# and certbot itself search.
DEFAULT_PROGRAM_DIRECTORIES = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
    "/snap/bin",
]
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def search_path() -> str:
    """Return the directories to search for a program, in the format of the PATH variable."""
    # The directory of freens-acme comes last. If the host uses the certbot snap, that directory
    # contains a second certbot, which is not the one that renews the certificates.
    return os.pathsep.join(
        [*os.get_exec_path(), *DEFAULT_PROGRAM_DIRECTORIES, os.path.dirname(sys.argv[0])]
    )


def missing_program(shell_line: str) -> str | None:
    """Check the program in a shell command. Return the program's name if it cannot be run.

    For example, return "/opt/reload" for "/opt/reload nginx" if /opt/reload is missing or not
    executable. Only the first program in the command is checked.

    Return None if the program can be run. Also return None for a name such as "$HOME/reload", which
    only a shell can expand.
    """
    lexer = shlex.shlex(shell_line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = [word for word in lexer if not ASSIGNMENT.match(word)]
    except ValueError:
        return None
    if not words or re.search(r"[$`(<>{]", words[0]):  # Only the shell can expand such a word.
        return None
    return None if is_program(words[0]) else words[0]


@functools.cache
def is_program(word: str) -> bool:
    """Return True if `word` is the path of an executable file, or a command that sh can find."""
    if "/" in word:
        path = os.path.expanduser(word)
        return os.path.isfile(path) and _is_executable(path)
    # Ask the shell, because it also knows its built-in commands.
    command = ["/bin/sh", "-c", 'command -v -- "$0"', word]
    result = subprocess.run(command, env={"PATH": search_path()}, capture_output=True)
    return result.returncode == 0


def _is_executable(path: str) -> bool:
    # Root can run any file that has an execute bit. `os.access` may say otherwise, because the
    # systemd sandbox of the daily check removes that privilege. The renewal is not sandboxed.
    if os.geteuid() == 0:
        return bool(os.stat(path).st_mode & 0o111)
    return os.access(path, os.X_OK)
