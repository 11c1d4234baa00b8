"""Every lie about every subject, each within limits of time and memory: `make test-lies`."""

import resource
import signal
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lies.subjects import SUBJECTS, lies_for
from tests.lies.trial import judge, told

PATIENCE_SECONDS = 5  # of the processor's time
MAX_GROWTH_KIB = 512 << 10
MAX_NEW_ADDRESSES = 4 << 30  # so that a failing test spares the machine


@contextmanager
def bounded():
    def give_up(*_):
        pytest.fail("it took too long")

    peak, limits = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_NEW_ADDRESSES, limits[1]))
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, PATIENCE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < MAX_GROWTH_KIB, "it took too much memory"


@pytest.mark.parametrize("subject", SUBJECTS)
def test_every_lie(subject, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.config.registry._installed", dict)  # looking for plug-ins is half of a tiny start
    folder, faults = tmp_path / "model", []
    use = SUBJECTS[subject](folder)
    truth, lies = use(folder), lies_for(subject, folder)
    for lie in lies:
        try:
            with told(lie, folder), bounded():
                judge(lie, use, folder, truth)
        except (Exception, pytest.fail.Exception) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            faults.append(f"{lie.name}: {error!r:.200} at {Path(place.filename).name}:{place.lineno}")
    if faults:
        pytest.fail("\n".join([f"{len(faults)} of {len(lies)} lies:", *faults]), pytrace=False)
