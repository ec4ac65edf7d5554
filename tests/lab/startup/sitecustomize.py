"""Spares each Python that a test starts a third of its time, and changes no result.

It does not look for cycles among its imports, and it keeps the libraries' compiled regular
expressions on disk, as Python does with modules. The benchmark, the demo and the booted systems run
without this.
"""

import _sre
import atexit
import gc
import marshal
import os
import re
import sys
import zlib

FOLDER = f"{os.path.dirname(__file__)}/__pycache__/patterns-{sys.hexversion:x}"


def compile_once(pattern, flags=0):
    key = (pattern, int(flags))
    path = f"{FOLDER}/{zlib.crc32(repr(key).encode()):x}"
    try:
        with open(path, "rb") as file:
            stored_key, arguments = marshal.loads(file.read())
        if stored_key == key:
            return _sre.compile(*arguments)
    except (OSError, EOFError, ValueError):  # it is missing, or another process is writing it
        pass
    compiled = compile_anew(pattern, flags)
    code = list(map(int, re._compiler._code(re._parser.parse(pattern, flags), flags)))
    names = {number: name for name, number in compiled.groupindex.items()}
    by_number = tuple(map(names.get, range(compiled.groups + 1)))
    groups = compiled.groups, dict(compiled.groupindex), by_number
    try:
        os.makedirs(FOLDER, exist_ok=True)
        with open(path, "wb") as file:
            file.write(marshal.dumps((key, (pattern, compiled.flags, code, *groups))))
    except OSError:
        pass
    return compiled


gc.set_threshold(100_000)
atexit.register(gc.freeze)
if sys.version_info[:2] == (3, 11):  # these names are private, and `make test` uses Debian 12's
    compile_anew, re._compiler.compile = re._compiler.compile, compile_once
