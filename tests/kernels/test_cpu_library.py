"""Finding and choosing a library, and Python's agreement with its header."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch

from tests.kernels.batches import ints, make_batch, make_draws
from tests.kernels.delta import Layer, random_delta, random_inputs
from tests.kernels.experts import random_experts
from tests.kernels.quantised import make_routing, random_quantised
from tokenmill.errors import DeviceError
from tokenmill.kernels.cpu import CpuKernels, library
from tokenmill.kernels.cpu.variants import VARIANTS
from tokenmill.kernels.operands import Adapters, AttentionSpec, Norm

needs_library = pytest.mark.skipif(not library.runnable_variants(), reason="the C kernels were not built")


def test_without_a_library(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    assert library.runnable_variants() == []
    with pytest.raises(DeviceError, match="gcc or clang"):
        CpuKernels(torch.float32, 1)


def test_listing_variants_needs_no_torch():
    script = f"import sys, {library.__name__} as library; library.runnable_variants(); sys.exit('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


@needs_library
def test_a_variant_that_is_switched_off_runs_only_when_named(monkeypatch):
    for name in VARIANTS.keys() - {"baseline"}:
        monkeypatch.setitem(VARIANTS, name, VARIANTS[name]._replace(switched_on=False))
    assert CpuKernels(torch.float32, 2).description == "C kernels (baseline, 2 threads)"
    best = library.runnable_variants()[0]
    assert CpuKernels(torch.float32, 1, best).variant.name == best


@needs_library
def test_a_variant_for_another_processor_is_refused():
    foreign = next(name for name in VARIANTS if name not in library.runnable_variants())
    with pytest.raises(DeviceError, match=r"Choose from .*baseline"):
        CpuKernels(torch.float32, 1, foreign)


@needs_library
@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads Linux's /proc")
def test_features_are_those_that_linux_reports():
    reported = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    for feature in {feature for variant in VARIANTS.values() for feature in variant.features}:
        assert library.load("baseline").processor_has(feature.encode()) == (feature in reported), feature


@needs_library
def test_a_tensor_with_gaps_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        CpuKernels(torch.float32, 1).add(torch.zeros(4, 8)[:, :4], torch.zeros(4, 4))


@needs_library
@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [((8, 8), torch.bfloat16, "in float32"), ((8, 129), torch.float32, "128"), ((8, 8, 5), torch.float32, "4 taps")],
)
def test_states_that_the_kernels_cannot_run_are_refused(shape, dtype, cause):
    kernels = CpuKernels(torch.float32, 1)
    with pytest.raises(ValueError, match=cause):
        kernels.allocate_states(random_delta(kernels, 1, 1, *shape), 1, dtype)


@needs_library
def test_every_call_lists_the_fields_of_its_struct(monkeypatch):
    header = re.sub(r"//.*", "", (library.FOLDER / "operations.h").read_text())
    structs = {
        name: re.findall(r"(\w+) (\*?)(\w+);", body)
        for body, name in re.findall(r"struct \{(.*?)\} (\w+);", header, re.S)
    }

    def check(struct, fields):
        assert list(fields) == [name for _, _, name in structs[struct]]
        for (kind, pointer, _), value in zip(structs[struct], fields.values(), strict=True):
            expected = (
                torch.Tensor | None if pointer else Mapping if kind in structs else float if kind == "double" else int
            )
            assert isinstance(value, expected)
            if expected is Mapping:
                check(kind, value)

    kernels, calls = CpuKernels(torch.float32, 1), {}
    monkeypatch.setattr(kernels, "_call", lambda operation, rows, **fields: calls.update({operation: fields}))
    x, index, spec = torch.zeros(1, 6), ints([0]), AttentionSpec(1, 1, 2, 1)
    matrix = kernels.pack(x)
    adapters = Adapters(kernels.allocate_adapters(matrix, [1], 1, 1), make_routing([0], 1, "cpu"))
    kernels.pack(random_quantised(1, 6, "int4", zeros=True, order=True))
    kernels.embed(matrix, index), kernels.linear(x, matrix, adapters=adapters), kernels.normalize(x, Norm(x[0], 0))
    kernels.fill_pending(index, index), kernels.take_rows(x, index, x), kernels.add(x, x), kernels.scale(x, 2)
    batch = make_batch([range(1)], [[0]], 16, "cpu")
    kernels.attend(x, spec, kernels.allocate_cache(spec, 1, 16), batch)
    kernels.mix_experts(x, random_experts(kernels, 2, 1, 6, 4).packed(kernels), batch)
    kernels.mask(x, index, index), kernels.sample(x, make_draws([{}], "cpu"), index), kernels.multiply(x, x, range(1))
    kernels.log_softmax(x), kernels.rank(x, x[0], 1)
    delta = random_delta(kernels, 1, 1, 2, 2)
    Layer(kernels, delta, 1).step(random_inputs(kernels, delta, 1), [(range(1), -1, {})])

    assert calls.keys() == set(re.findall(r"\bop_(\w+)", header))
    for operation, fields in calls.items():
        check(operation.title().replace("_", ""), fields)
