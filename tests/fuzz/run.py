"""Fuzzes the parsers with atheris: python -m tests.fuzz.run [--seconds N | --runs N] [TARGET ...]

A target is a module in targets/ with
  SEEDS     {kind: [value, ...]}: good inputs, as JSON values
  READERS   the modules or packages under test, whose string constants become keys and values
  prepare   (folder) -> check(kind, value, chance), which raises if the code is wrong

An input is the JSON of [kind, seed of `chance`, value]. Give the file of a finding to --replay to run it again.
"""

import argparse
import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.confinement import Confinement
from tests.fuzz.mutation import Mutator

TARGETS = sorted(path.stem for path in Path(__file__).with_name("targets").glob("*.py"))
KEPT = Path(__file__).parents[2] / "build" / "fuzz"
LIMITS = ["-max_len=16384", "-timeout=20", "-rss_limit_mb=2048"]  # of an input, of its seconds, and of the process


def fuzz(name, folder, options):
    import atheris

    with atheris.instrument_imports(include=["tokenmill"], exclude=["tokenmill.kernels.triton"]):
        target = importlib.import_module(f"tests.fuzz.targets.{name}")
        check = target.prepare(folder / "files")
    mutator = Mutator(target.SEEDS, target.READERS, lambda *given: atheris.Mutate(*given))  # Fuzz() replaces that
    confinement = Confinement(folder)
    seeds = [[kind, 0, value] for kind, values in target.SEEDS.items() for value in values]
    for index, seed in enumerate(seeds):
        (folder / "seeds" / str(index)).write_text(json.dumps(seed))

    def run_one(data):
        if data.startswith(b"["):  # libFuzzer also tries the empty input
            kind, seed, value = json.loads(data)
            with confinement:
                check(kind, value, random.Random(seed))

    def mutate(data, max_size, seed):
        chance = random.Random(seed)
        kind, _, value = json.loads(data) if data.startswith(b"[") else chance.choice(seeds)
        mutant = json.dumps([kind, chance.randrange(1000), mutator.mutated(value, chance)]).encode()
        return mutant if len(mutant) <= max_size else data

    atheris.Setup([name, *LIMITS, f"-artifact_prefix={KEPT / name}-", *options], run_one, custom_mutator=mutate)
    atheris.Fuzz()


def passes(name, flags):
    """In a process of its own, since libFuzzer ends the one that it runs in."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, corpus = Path(temporary).resolve(), KEPT / name
        for each in (folder / "files", folder / "seeds", corpus):
            each.mkdir(parents=True, exist_ok=True)
        if flags.replay:
            options = [flags.replay.resolve()]
        elif flags.runs:
            options = [f"-runs={flags.runs}", "-seed=1", "-verbosity=0", folder / "seeds"]
        else:
            options = [f"-max_total_time={flags.seconds}", corpus, folder / "seeds"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "HF_"))}
        environment |= {"HF_HUB_OFFLINE": "1", "HOME": str(folder), "TMPDIR": str(folder), "PYTHONHASHSEED": "0"}
        environment |= {"TOKENMILL_LOGGING_LEVEL": "ERROR", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        script = "import sys, tests.fuzz.run as run; run.fuzz(sys.argv[1], run.Path(sys.argv[2]), sys.argv[3:])"
        print(f"--- {name}", flush=True)
        return subprocess.run([sys.executable, "-c", script, name, folder, *options], env=environment).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"Of {', '.join(TARGETS)}. Unset: all.")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--seconds", type=int, default=120, help="For each target. Its corpus grows in build/fuzz/.")
    how.add_argument("--runs", type=int, help="So many inputs for each target, from its seeds and a fixed chance.")
    how.add_argument("--replay", type=Path, metavar="FILE", help="Run only this input, in the one target named.")
    flags = parser.parse_args()
    if set(flags.targets) - set(TARGETS) or (flags.replay and len(flags.targets) != 1):
        parser.error(f"name {'one' if flags.replay else 'any'} of {', '.join(TARGETS)}")
    if failed := [name for name in flags.targets or TARGETS if not passes(name, flags)]:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in {KEPT}.")


if __name__ == "__main__":
    main()
