"""Keeps the front's memory cheap to collect, and level over a long life."""

import gc
import threading
import time

from tokenmill.config.host import trim_heap

COLLECT_AFTER_OBJECTS = 20_000  # at Python's 700, one step's short-lived objects would set off several collections
TRIM_SECONDS = 10.0


def tend_memory() -> None:
    """Once the start is over, and for the rest of the process's life."""
    gc.freeze()  # full collections then walk only what requests have made
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    threading.Thread(target=_keep_trimming, name="tokenmill-trim", daemon=True).start()


def _keep_trimming() -> None:
    """glibc gives threads heaps of their own, up to eight for each core, and each stays as large as it has ever been.

    Remembered grammars come and go in all of them, so their sum creeps up. Fewer heaps would stop that too, but two
    threads that tokenize on one heap take over three times as long.
    """
    while True:
        time.sleep(TRIM_SECONDS)
        trim_heap()
