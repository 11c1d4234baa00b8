"""The kernel and engine tests on C kernels built with AddressSanitizer and UBSan: python -m tests.sanitizers.address

Further arguments go to pytest. The libraries are kept in build/sanitized/, apart from the package's own.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenmill.kernels.cpu import library, variants

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / "build" / "sanitized"
FLAGS = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC")
KERNEL_TESTS = "operations attention_variants adapters delta experts fp8_cache quantised cpu_quantised cpu_recorder"
TESTS = [
    "tests/sanitizers/planted_faults.py",
    *(f"tests/kernels/test_{name}.py" for name in KERNEL_TESTS.split()),
    *(f"tests/core/test_{name}.py" for name in ("accuracy", "engine", "quantised_models", "recurrent", "windows")),
    "tests/core/pooling/test_encoders.py",
]
LEFT_OUT = [
    *("interpreter", "cuda"),  # no C
    *("shards", "own_process"),  # other processes load the package's own libraries
    *("real_weights", "whatever_its_company"),  # minutes
    *("share_a_few_buffers", "returns_its_memory"),  # they count what exact_memory.py changes
    *("avx512-float", "avx512_bf16-float"),  # the same code as avx512_vnni's, or as their own for bfloat16
]


def build(name):
    built, sources = LIBRARIES / f"{name}.so", sorted(library.FOLDER.glob("*.c"))
    inputs = [*sources, *library.FOLDER.glob("*.h"), Path(variants.__file__), Path(__file__)]
    if not built.exists() or built.stat().st_mtime < max(each.stat().st_mtime for each in inputs):
        print(f"Building {built}", flush=True)
        subprocess.run(["gcc", *variants.VARIANTS[name].flags, *FLAGS, *sources, "-lm", "-o", built], check=True)


def gcc_library(name):
    return subprocess.run(
        ["gcc", f"-print-file-name={name}"], check=True, capture_output=True, text=True
    ).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--jobs", type=int, default=2, help="How many compilers, and then test processes.")
    flags, for_pytest = parser.parse_known_args()
    LIBRARIES.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(flags.jobs) as compilers:
        list(compilers.map(build, library.runnable_variants()))
    environment = os.environ | {
        # The sanitizer wraps the throwing of C++ exceptions, and must find the real function before torch is loaded.
        "LD_PRELOAD": f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:redzone=128:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # A report goes to the descriptor of stderr and ends the process, so pytest must not capture that.
    options = ["-p", "tests.sanitizers.exact_memory", "--capture=sys", "-k", f"not ({' or '.join(LEFT_OUT)})"]
    options += ["--numprocesses", str(flags.jobs)] if flags.jobs > 1 else []
    os.chdir(ROOT)
    os.execve(sys.executable, [sys.executable, "-m", "pytest", *options, *TESTS, *for_pytest], environment)


if __name__ == "__main__":
    main()
