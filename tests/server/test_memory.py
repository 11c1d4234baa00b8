"""What the front's threads have freed goes back to the system."""

import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import os
from concurrent.futures import ThreadPoolExecutor

from tests.server.running import eventually
from tokenmill.server import memory
from tools.soak.vitals import measure

def resident():
    return measure(os.getpid(), 0).memory

def remember_a_little():
    return [os.urandom(50_000) for _ in range(2000)][::50]  # what stays is spread over the thread's heap

before = resident()
remembered = ThreadPoolExecutor(1).submit(remember_a_little).result()
assert resident() > before + 80, "nothing was stranded"
memory.TRIM_SECONDS = 0.01
memory.tend_memory()
eventually(lambda: resident() < before + 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps the memory")
def test_memory_between_what_a_thread_left_behind_is_returned():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
