"""Broken installations and drivers, with stand-ins for torch and nvidia-smi."""

import os
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

import tokenmill
from tokenmill.doctor import driver, examination, interpreter, probe, toolchain
from tokenmill.doctor.findings import Finding


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """A stand-in torch runs none."""
    monkeypatch.setattr(examination, "_in_child", lambda probe, topic, *_: iter([Finding(topic, "checked")]))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libcudnn.so.9:\\n\\x1b[2Jnot found')", r"raised ImportError (libcudnn.so.9: \x1b[2Jnot"),
        ("raise SystemExit(3)", "raised SystemExit (3)"),
        ("import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.kill(os.getpid(), 11)", "crashed"),
        ("print('PROBLEM Device noise', flush=True); import os; os._exit(0)", "ended"),
    ],
)
def test_a_broken_torch_is_named_and_the_rest_is_still_examined(machine, source, cause):
    machine.write("torch.py", source)
    machine.write("helper.py", "__version__ = '1'")
    machine.requires("torch>=2.6", "helper")
    machine.driver()
    lines = machine.doctor()
    assert lines["torch"].startswith(f"PROBLEM Importing torch {cause}")
    assert f"{sys.executable} -m pip install --force-reinstall 'torch>=2.6'" in lines["torch"]
    assert lines["Packages"].startswith("ok The other 1")
    assert lines["Driver"] == "ok 550.54, for CUDA up to 12.4, with 2 x NVIDIA L4"
    assert not {"Device", "Kernels"} & lines.keys()


def test_an_import_that_hangs_is_ended(machine, monkeypatch):
    machine.write("hangs.py", "import signal; signal.pause()")
    child = probe.Probe()
    child.call("packages:is_there", "hangs")
    process = child._child[0]
    with monkeypatch.context() as hurried, pytest.raises(probe.Failure, match=r"did not end within 0\.1 s"):
        hurried.setattr(probe, "SECONDS", 0.1)
        child.call("packages:load", "hangs")
    assert process.returncode is not None
    assert child.call("packages:is_there", "hangs")
    child.close()


def test_each_other_package_and_extra_gets_its_own_remedy(machine):
    machine.torch(version="2.4.1+cu121")
    machine.write("yaml.py", "raise OSError('bad ELF')")
    machine.write("ray.py", "import ray_is_not_there")
    machine.write("left_behind/README", "")
    machine.requires("torch>=2.6", "left-behind>=1", "PyYAML>=6", "absent; extra == 'dev'")
    lines = machine.doctor("--distributed-executor-backend", "ray")
    assert "torch is 2.4.1+cu121, which Tokenmill does not take" in lines["torch"]
    missing, broken, extra = lines["Packages"].splitlines()
    assert "left-behind is not installed" in missing and "install 'left-behind>=1'" in missing
    assert "Importing pyyaml raised OSError (bad ELF)" in broken
    assert "install 'tokenmill[ray]'" in extra


def test_the_command_runs_with_no_package_but_ours(tmp_path):
    (tmp_path / "tokenmill").symlink_to(Path(tokenmill.__file__).parent)
    (tmp_path / "serve.yaml").write_text("port: 1")
    command = [sys.executable, "-S", "-m", "tokenmill", "doctor", "--swap-space", "4"]
    for more, flags in (([], "note     Flags     swap_space"), (["--config", "serve.yaml"], "No module named 'yaml'")):
        ran = subprocess.run([*command, *more], cwd=tmp_path, env={"PATH": ""}, capture_output=True, text=True)
        assert "PROBLEM  torch     torch is not installed" in ran.stdout
        assert flags in ran.stdout
        assert ran.returncode == 1 and "Traceback" not in ran.stderr


def test_a_machine_with_no_card_is_well_unless_the_flags_ask_for_one(machine):
    machine.torch(cuda=None)
    assert machine.doctor()["Device"].startswith("ok The CPU, since no NVIDIA card is visible")
    assert machine.exit_code == 0
    assert "ask for a card, and none is visible" in machine.doctor("--device", "cuda")["Device"]


@pytest.mark.parametrize(
    ("torch", "visible", "cause"),
    [
        ({"cuda": None}, None, "this torch is built without CUDA; run"),
        ({"cuda": "13.0"}, None, "The driver 550.54 is too old for torch's CUDA 13.0"),
        ({}, "", "CUDA_VISIBLE_DEVICES='' hides every card; unset it, choose from 0, 1"),
        ({}, "2,0", "CUDA_VISIBLE_DEVICES='2,0' hides every card"),
        ({"complaint": "Error 802: not initialized"}, "1", "torch cannot use the card (Error 802: not initialized)"),
    ],
)
def test_what_keeps_torch_from_a_card(machine, monkeypatch, torch, visible, cause):
    machine.torch(**torch)
    machine.driver()
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (line,) = machine.doctor()["Device"].splitlines()
    assert line.startswith("PROBLEM") and cause in line


def test_a_driver_that_fails_is_no_problem_for_who_asks_for_the_cpu(machine, monkeypatch):
    machine.torch()
    machine.driver("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch); reboot" in machine.doctor()["Device"]
    assert machine.doctor("--device", "cpu")["Kernels"] == "ok checked" and machine.exit_code == 0
    machine.driver("while :; do :; done")
    monkeypatch.setattr(driver, "SECONDS", 0.05)
    assert driver.ask_driver().fault == "no answer within 0.05 s"


def test_what_triton_needs(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "sysconfig", SimpleNamespace(get_path=lambda *_: machine.folder))
    machine.torch(cards=2)
    machine.driver()
    machine.write("triton.py", "import triton_is_not_there")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(machine.write("a file", "") / "below"))
    lines = machine.doctor()
    assert lines["Device"] == "ok 2 x L4 (sm_89, 22.0 GiB), through CUDA 12.8"
    for line, cause in zip(lines["Triton"].splitlines(), ["Importing triton", "C compiler", "Python.h"], strict=True):
        assert line.startswith("PROBLEM") and cause in line
    assert f"PROBLEM Cannot write to {machine.folder / 'a file' / 'below'}" in lines["Cache"]
    assert "Kernels" not in lines

    machine.write("triton.py", "__version__ = '3.5.0'")
    machine.write("Python.h", "")
    machine.program("gcc", "")
    monkeypatch.delenv("TRITON_CACHE_DIR")
    lines = machine.doctor()
    assert (machine.exit_code, lines["Kernels"]) == (0, "ok checked")
    assert lines["Cache"] == f"ok Compiled kernels are kept in {tmp_path / 'kernels' / 'kernels'}"
    assert not list((tmp_path / "kernels" / "kernels").iterdir())


def test_a_command_of_another_environment_than_python(machine, monkeypatch, tmp_path):
    venv.create(other := tmp_path / "other", symlinks=True)
    monkeypatch.setenv("PATH", f"{other / 'bin'}{os.pathsep}{machine.folder}")
    assert list(interpreter.check())[-1].level == "warning"
    machine.write("tokenmill", f"#!{sys.executable}\n").chmod(0o755)
    found = list(interpreter.check())[-1]
    assert found.level == "problem"
    assert f"environment {Path(sys.prefix).resolve()}, and `python` of {other.resolve()}" in found.text
    monkeypatch.setenv("PATH", f"{machine.folder}{os.pathsep}{Path(sys.executable).parent}")
    assert {each.level for each in interpreter.check()} == {"ok"}


def test_a_refused_flag_is_one_more_problem_and_no_key_is_shown(machine):
    machine.torch(cuda=None)
    lines = machine.doctor("m", "--api-key", "s3cret", "--hf-token", "s3cret", "--decode-context-parallel-size", "2")
    assert lines["Flags"].startswith("PROBLEM decode_context_parallel_size=2 is not supported")
    assert lines["Device"].startswith("ok") and "s3cret" not in str(lines)
