"""With this folder on PYTHONPATH, every Python process has the faults that PLANTED_FAULTS names."""

import os
import subprocess
import sys
import threading

from tokenmill.scheduler.adapter_slots import AdapterSlots
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.states import StateTables

kept = []


def before(owner, name, act):
    original = getattr(owner, name)

    def both(self, *arguments):
        act(self, *arguments)
        return original(self, *arguments)

    setattr(owner, name, both)


def once(act):
    acts = [act]
    return lambda *arguments: acts and acts.pop()(*arguments)


def waste(scheduler, job):
    kept.extend([b"x" * 2**19, os.dup(0), threading.Thread(target=threading.Event().wait, daemon=True).start()])


def litter(scheduler, job):
    print("Something odd happened.", flush=True)
    subprocess.Popen([sys.executable, "-I", "-c", "import time; time.sleep(600)"])


def lose_every_fiftieth():
    add = Scheduler.add
    Scheduler.add = lambda scheduler, job: None if job.id > 300 and job.id % 50 == 0 else add(scheduler, job)


FAULTS = {
    "block": lambda: before(Scheduler, "abort", once(lambda scheduler, _: scheduler.pool.hold(1, ()))),
    "state slot": lambda: before(StateTables, "close", once(lambda tables, _: tables.slots.hold(1, ()))),
    "adapter slot": lambda: before(AdapterSlots, "hold", once(lambda slots, _: leak_slot(slots))),
    "shared cache": lambda: setattr(Request, "_root_hash", lambda _: b"whatever the adapter"),
    "waste": lambda: before(Scheduler, "add", lambda scheduler, job: job.id > 256 and waste(scheduler, job)),
    "litter": lambda: before(Scheduler, "add", once(litter)),
    "lost job": lose_every_fiftieth,
}


def leak_slot(slots):
    slots._slot_of[b"gone"], slots._holders[b"gone"] = 0, 1


for fault in filter(None, os.environ.get("PLANTED_FAULTS", "").split(",")):
    FAULTS[fault]()
