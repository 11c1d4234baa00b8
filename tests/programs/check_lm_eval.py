"""lm-evaluation-harness gets from Tokenmill what it gets from transformers, for each of its three kinds of request."""

import json

import pytest

TASKS = ("choose", "read", "write")


@pytest.fixture(scope="module")
def evaluate(python, tmp_path_factory):
    def evaluate(launcher, back_end, arguments):
        """The metrics, and the model's answer to every request."""
        out = tmp_path_factory.mktemp(back_end)
        tasks = ",".join(f"tasks/{task}.yaml" for task in TASKS)
        flags = ("--tasks", tasks, "--batch_size", 4, "--device", "cpu", "--log_samples", "--output_path", out)
        python(*launcher, "--model", back_end, "--model_args", arguments, *flags)
        results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
        metrics = {name: value for task in TASKS for name, value in results[task].items() if name.endswith(",none")}
        lines = [line for task in TASKS for line in next(out.rglob(f"samples_{task}_*")).read_text().splitlines()]
        return metrics, list(leaves([json.loads(line)["filtered_resps"] for line in lines]))

    return evaluate


def leaves(value):
    """The harness writes numbers as strings."""
    if isinstance(value, list):
        for each in value:
            yield from leaves(each)
    else:
        yield float(value) if value.startswith("-") else value


@pytest.fixture(scope="module")
def truth(evaluate, folders):
    metrics, answers = evaluate(("-m", "lm_eval"), "hf", f"pretrained={folders['chat']},dtype=float32")
    assert metrics["acc,none"] == 1 and {" Paris", "True", "False"} <= set(answers) and len(answers) == 28
    return pytest.approx(metrics, abs=1e-4), pytest.approx(answers, abs=2e-3)


def test_its_vllm_back_end(evaluate, folders, truth):
    launcher = ("-m", "tokenmill", "as-vllm", "lm_eval")
    assert evaluate(launcher, "vllm", f"pretrained={folders['chat']},dtype=float32") == truth


def test_through_the_server(evaluate, folders, chat_server, truth):
    arguments = f"model=smol,tokenizer={folders['chat']},base_url={chat_server.url}/v1/completions,num_concurrent=2"
    assert evaluate(("-m", "lm_eval"), "local-completions", arguments) == truth
