"""A short soak passes, and one of a server with planted faults names each. `make test-soak` runs these."""

import re
import sys
from pathlib import Path

import pytest

from tools.soak.__main__ import main
from tools.soak.findings import CHECKS


@pytest.fixture
def soak(monkeypatch, capsys):
    def run(*flags, faults=()):
        """The details of each check that failed."""
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setenv("PLANTED_FAULTS", ",".join(faults))
        monkeypatch.setattr(sys, "path", [str(Path(__file__).with_name("planted")), *sys.path])
        status = main(["--seconds", "6", "--samples", "150", *flags, *["--no-upkeep"] * bool(faults)])
        output = capsys.readouterr().out
        print(output)  # for the report of a failure
        failed = dict(re.findall(r"^FAILED +(\w+): .*((?:\n .*)*)", output, re.MULTILINE))
        assert status == bool(failed), output
        assert failed or len(re.findall("^ok ", output, re.MULTILINE)) == len(CHECKS)
        return failed

    return run


def test_a_sound_server_passes(soak):
    assert soak("--family", "gemma3_text") == {}


def test_leaks_wrong_answers_and_litter_are_caught(soak):
    failed = soak(faults=["block", "shared cache", "waste", "litter"])
    assert failed.keys() == {"returns", "answers", "memory", "threads", "files", "log", "exit"}
    assert "The engine" in failed["memory"] and "The front" not in failed["memory"]


def test_so_are_slots_that_never_return(soak):
    failed = soak("--family", "qwen3_5_text", faults=["state slot", "adapter slot"])
    assert "kv_cache_usage_perc" in failed["returns"] and "adapter slots" in failed["returns"]


def test_so_is_a_request_that_never_ends(soak):
    assert "Timeout" in soak("--patience", "10", "--samples", "1", faults=["lost job"])["endings"]
