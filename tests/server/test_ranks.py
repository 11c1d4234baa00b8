"""Real processes: a server of two replicas with two ranks each, and a script with no __main__ guard."""

import os
import signal
import subprocess
import sys

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import load_oracle, oracle_logits
from tests.process_tree import children, is_running, listening_addresses
from tests.server.running import Server, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
PROMPT = [5, 9, 200, 31]
SCRIPT = """
import resource, sys, time
from tokenmill import LLM, SamplingParams
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
more_than_select_takes = [open("/dev/null") for _ in range(1100)]
llm = LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True, **{sys.argv[2]: 2})
(output,) = llm.generate({"prompt_token_ids": [5, 9]}, SamplingParams(max_tokens=3, ignore_eos=True))
print(len(output.outputs[0].token_ids), "torch" in sys.modules, flush=True)
time.sleep(100)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


def test_a_rank_takes_only_its_replica_down(folder):
    flags = (folder, "-tp", 2, "-dp", 2, "--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init")
    request = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    expected = [oracle_logits(load_oracle(folder), PROMPT)[-1].argmax().item()]

    def answer(headers=None):
        return server.ask("/v1/completions", request, headers).json()["choices"][0]["token_ids"]

    with Server(*flags, launcher=("-m", "tokenmill", "serve")) as server:
        assert [answer({"X-data-parallel-rank": replica}) for replica in "01"] == [expected] * 2
        engines = server.replica_pids(2)
        ranks = [children(engine) for engine in engines]
        addresses = [address for pid in (*engines, *ranks[0], *ranks[1]) for address in listening_addresses(pid)]
        assert addresses and all(address.is_loopback for address in addresses)

        os.kill(ranks[0][1], signal.SIGKILL)
        eventually(lambda: server.metric("tokenmill:replica_up") == 1)
        assert f"Rank 1 (process {ranks[0][1]}) was killed" in server.log
        assert [answer() for _ in range(3)] == [expected] * 3

        os.kill(engines[1], signal.SIGKILL)
        assert server.wait() == 1
        eventually(lambda: not any(map(is_running, (*engines, *ranks[0], *ranks[1]))))


@pytest.mark.parametrize("size", ["pipeline_parallel_size", "data_parallel_size"])
def test_killing_a_script_ends_even_a_stopped_child(folder, tmp_path, size):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", folder, size], stdout=subprocess.PIPE, text=True
    ) as script:
        try:
            assert script.stdout.readline() == "3 False\n"
            ranks = children(script.pid)
            os.kill(ranks[0], signal.SIGSTOP)
        finally:
            script.kill()
    assert len(ranks) == 2
    eventually(lambda: not any(map(is_running, ranks)))
