"""What a test does to a rank before it starts."""

import os
import signal
import time

from tokenmill import parallel
from tokenmill.core import startup
from tokenmill.runner.runner import Runner


def _before(owner, name, mishap, calls=0):
    usual, count = getattr(owner, name), iter(range(10**9))

    def replacement(*args, **keywords):
        if next(count) == calls:
            mishap()
        return usual(*args, **keywords)

    setattr(owner, name, replacement)


def hang():
    time.sleep(3600)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def fail():
    raise RuntimeError("the card fell off the bus")


def while_meeting(mishap):
    _before(parallel, "join", mishap)


def while_loading(mishap):
    _before(startup, "load", mishap)


def at_the_third_step(mishap):
    _before(Runner, "begin", mishap, calls=2)


def record_over_gloo():
    """A recording then leaves out the collectives, as a broken capture would."""
    parallel.Group.can_be_recorded = True


def pose_as_another_machine():
    """NCCL then accepts two ranks on one card, and joins them by sockets."""
    os.environ["NCCL_HOSTID"] = f"machine-{os.getpid()}"
