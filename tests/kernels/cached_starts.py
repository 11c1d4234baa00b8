"""Plays an engine's start with no GPU: compiles a kernel for an H100, and builds and loads a C module as a launcher is.

Each line of input lists the starts to run at once, and a line of output gives their outcomes. A start is a fork of this
process, which has imported everything and compiled nothing. It has Triton's compiler, and the tests its interpreter.
"""

import hashlib
import json
import multiprocessing
import os
import sys
import tempfile

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.compiler import ASTSource

from tokenmill.kernels.triton import cache

MODULE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", "It loads."};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }
"""


@triton.jit
def store_one(out):
    tl.store(out, 1.0)


def compile_both():
    kernel = triton.compile(ASTSource(store_one, {"out": "*fp32"}), GPUTarget("cuda", 90, 32))
    driver.library_dirs, driver.libraries = list, []  # Triton 3.2 would link it with libcuda
    module = driver.compile_module_from_src(MODULE, "launcher")
    return [hashlib.sha256(kernel.asm["cubin"]).hexdigest(), module.__doc__]


def start(environment, version=None, then_the_users=False):
    os.environ.update(environment)
    tempfile.tempdir = None
    if hasattr(triton, "knobs") and "TRITON_HOME" not in environment:
        triton.knobs.cache.__dict__["home_dir"] = environment["HOME"]  # it read that at its import
    if version:
        cache._VERSIONS = (version, *cache._VERSIONS[1:])
    before = dict(os.environ)
    outcome = cache.run_as_ours(compile_both)
    assert not then_the_users or compile_both() == outcome
    assert os.environ == before
    return outcome


def run_at_once(starts):
    context = multiprocessing.get_context("fork")
    outcomes = context.SimpleQueue()
    children = [context.Process(target=lambda each=each: outcomes.put(start(**each))) for each in starts]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [outcomes.get() if child.exitcode == 0 else f"exit code {child.exitcode}" for child in children]


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(run_at_once(json.loads(line))), flush=True)
