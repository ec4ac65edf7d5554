"""Spares each Python that a test starts a fifth of its time: looking for cycles among its imports.

The benchmark, the demo and the booted systems run without this.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
