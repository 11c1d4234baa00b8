"""The kernel cache survives a cut-off write, two engines starting at once, a read-only home and an upgrade."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.config.folders import write_model
from tokenmill.kernels.disk_cache import cached

REPOSITORY = Path(__file__).parents[2]
PLACES = ("TOKENMILL_CACHE_ROOT", "VLLM_CACHE_ROOT", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TRITON_HOME")


def environment_without_places():
    return {name: value for name, value in os.environ.items() if name not in (*PLACES, "TRITON_INTERPRET")}


def files_in(folder):
    """Each with what changes when it is written again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def cut_off(paths):
    for path in paths:
        os.truncate(path, path.stat().st_size // 2)


def unwritable(folder):
    """A path below a regular file, since permissions do not stop root."""
    (folder / "file").touch()
    return str(folder / "file" / "home")


@pytest.fixture
def user(tmp_path):
    """The environment of a user with an empty home and empty temporary files."""
    (tmp_path / "tmp").mkdir()
    return {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}


class TestOurOwn:
    @pytest.fixture(autouse=True)
    def _as_the_user(self, user, monkeypatch):
        for name in PLACES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HOME", user["HOME"])
        monkeypatch.setattr(tempfile, "tempdir", user["TMPDIR"])

    def test_a_result_is_kept_by_its_key(self):
        assert [cached(key, lambda: b"first") for key in ("1.0", "1.0")] == [b"first"] * 2
        assert [cached(key, lambda: b"second") for key in ("1.0", "1.1")] == [b"first", b"second"]

    def test_a_cut_off_result_is_computed_again(self, tmp_path):
        cached("key", lambda: b"first")
        cut_off(files_in(tmp_path))
        assert [cached("key", result.encode) for result in ("second", "third")] == [b"second"] * 2

    def test_writers_at_once_see_only_whole_results(self, tmp_path):
        results = [bytes([number]) * 100_000 for number in range(8)]
        with ThreadPoolExecutor(8) as pool:
            for key in "abcdefgh":
                assert set(pool.map(lambda result, key=key: cached(key, lambda: result), results)) <= set(results)
        assert not list(tmp_path.rglob("draft-*"))

    def test_a_read_only_home_is_named_once_and_results_are_still_kept(self, tmp_path, monkeypatch, log_lines):
        monkeypatch.setenv("HOME", unwritable(tmp_path))
        cached("other", lambda: b"")
        assert [cached("key", result.encode) for result in ("first", "second")] == [b"first"] * 2
        (line,) = log_lines
        assert "Cannot write to" in line and "TOKENMILL_CACHE_ROOT" in line

    def test_a_user_with_no_home_or_nowhere_to_write(self, tmp_path, monkeypatch):
        monkeypatch.setenv("TOKENMILL_CACHE_ROOT", "~nobody-of-this-name/cache")
        assert [cached("key", result.encode) for result in ("first", "second")] == [b"first"] * 2
        monkeypatch.setattr(tempfile, "tempdir", unwritable(tmp_path))
        assert cached("another key", lambda: b"third") == b"third"

    def test_a_spare_folder_that_others_may_write_to_is_not_used(self, tmp_path, monkeypatch):
        monkeypatch.setenv("HOME", unwritable(tmp_path))
        cached("key", lambda: b"planted")
        (spare,) = (tmp_path / "tmp").iterdir()
        spare.chmod(0o777)
        planted = files_in(spare)
        assert cached("key", lambda: b"computed") == b"computed"
        assert files_in(spare) == planted

    def test_triton_is_hashed_again_only_when_its_files_change(self, tmp_path, monkeypatch):
        triton = pytest.importorskip("triton")
        from tokenmill.kernels.triton.cache import _remembered

        library = tmp_path / "triton" / "_C" / "libtriton.so"
        library.parent.mkdir(parents=True)
        library.write_text("old")
        monkeypatch.setattr(triton, "__file__", str(tmp_path / "triton" / "__init__.py"))
        assert [_remembered(library.read_text)(), _remembered(pytest.fail)()] == ["old", "old"]
        library.write_text("newer")
        assert _remembered(library.read_text)() == "newer"


@pytest.fixture(scope="module")
def starts():
    """Runs starts at once, each given as the arguments of `cached_starts.start`, and checks what they compiled."""
    if not find_spec("triton"):
        pytest.skip("needs Triton")
    command, outcomes = [sys.executable, "-m", "tests.kernels.cached_starts"], []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, env=environment_without_places(), **pipes) as process:

        def run(*each):
            print(json.dumps(each), file=process.stdin, flush=True)
            for outcome in json.loads(process.stdout.readline()):
                assert outcome[1] == "It loads.", outcome
                outcomes.append(outcome)
                assert outcome == outcomes[0]

        yield run


@pytest.fixture(scope="module")
def first_home(starts, tmp_path_factory):
    """What engines that started at once on an empty home left there."""
    home = tmp_path_factory.mktemp("home")
    starts(*[{"environment": {"HOME": str(home)}}] * 2)
    return home


class TestTritons:
    @pytest.fixture
    def home(self, first_home, user):
        """A copy, as in an image that was built with a warm cache."""
        return shutil.copytree(first_home, Path(user["HOME"]))

    def test_engines_that_start_at_once_leave_a_cache_that_serves_the_next(self, starts, user, home):
        kept = files_in(home)
        assert {".cubin", ".so", ".result"} <= {path.suffix for path in kept}
        starts({"environment": user})
        assert files_in(home) == kept

    @pytest.mark.parametrize("pattern", ["*.so", "*.cubin", "*.json", "*.*"])
    def test_cut_off_files_are_made_again_once(self, starts, user, home, pattern):
        cut_off(path for path in files_in(home) if path.match(pattern))
        damaged = files_in(home)
        starts({"environment": user})
        mended = files_in(home)
        starts({"environment": user})
        assert files_in(home) == mended != damaged

    def test_with_a_read_only_home_the_second_start_is_still_warm(self, starts, user, tmp_path):
        user["HOME"] = unwritable(tmp_path)
        starts({"environment": user})
        kept = files_in(tmp_path / "tmp")
        starts({"environment": user})
        assert kept and files_in(tmp_path / "tmp") == kept

    def test_an_upgrade_uses_nothing_compiled_before_it(self, starts, user, home):
        kept = files_in(home)
        starts({"environment": user, "version": "99.0"})
        assert {".cubin", ".so"} <= {path.suffix for path in files_in(home).keys() - kept}

    def test_the_users_folder_is_used(self, starts, user, home, tmp_path):
        kept = files_in(home)
        starts({"environment": user | {"TRITON_CACHE_DIR": str(tmp_path / "chosen")}})
        assert files_in(home) == kept
        assert list((tmp_path / "chosen").rglob("*.cubin"))

    def test_the_users_kernels_go_to_tritons_own_cache(self, starts, user, home):
        assert not (home / ".triton").exists()
        starts({"environment": user, "then_the_users": True})
        assert list((home / ".triton").rglob("store_one.cubin"))


ENGINE = """
import sys, tokenmill
llm = tokenmill.LLM(sys.argv[1], load_format="dummy", skip_tokenizer_init=True, kv_cache_memory_bytes=1 << 20)
params = tokenmill.SamplingParams(temperature=0, max_tokens=1)
print(llm.generate({"prompt_token_ids": [5, 6, 7]}, params, use_tqdm=False)[0].outputs[0].token_ids)
"""


@pytest.mark.gpu
def test_engines_start_at_once_with_a_read_only_home_and_then_on_cut_off_files(user, tmp_path):
    command = [sys.executable, "-c", ENGINE, write_model(tmp_path / "model")]
    environment = environment_without_places() | user | {"HOME": unwritable(tmp_path)}

    def start(_=None):
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
        assert ended.returncode == 0 and "Triton cannot run" not in ended.stderr, ended.stderr
        return ended.stdout

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(start, range(2))
    kept = list(files_in(tmp_path / "tmp"))
    cut_off(path for path in kept if "cuda_utils" in path.name or path.name.endswith("fill_pending.cubin"))
    assert any("cuda_utils" in path.name for path in kept)
    assert first == second == start()
