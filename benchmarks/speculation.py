"""Speculative decoding against plain decoding, as a line of JSON for each case.

cpu: real weights, with n-grams and with a draft model. gpu: random weights, which say nothing about acceptance, so it
times a step that verifies drafts against a plain one.
"""

import argparse
import json
import random
import statistics
import time
from array import array
from dataclasses import replace
from pathlib import Path

from tokenmill import LLM, SamplingParams
from tokenmill.plan import Job, StepCosts
from tokenmill.scheduler.speculation import backoff
from tokenmill.scheduler.speculation.drafter import Drafter, Offer

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_8B = Path(__file__).parent / "models" / "llama3-8b"
NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
DRAFT_MODEL = {"model": SMALL, "num_speculative_tokens": 4}
GPU_DRAFTS = 4

PASSAGE = (
    "The mill stood at the bend of the river, where the water ran fastest. Every morning Anna opened the sluice, and "
    "the great wheel began to turn before the village woke. Farmers brought wheat and barley from the hills in autumn, "
    "and waited in the yard while their sacks were weighed. Anna kept the accounts in a green book, which her father "
    "had begun forty years earlier. When the river froze in January, she dressed the stones, mended the belts and "
    "oiled the gears. Nobody in the valley could remember a spring when the flour had come late."
)
CODE = '''def load_scores(path):
    """Reads one name and one score from each line."""
    data = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, score = line.strip().split(",")
            data[name] = float(score)
    return data


def best_students(data, count=3):
    ranked = sorted(data, key=data.get, reverse=True)
    return ranked[:count]
'''
# Each reply is begun for the model, since so small a one often ignores its instructions.
TASKS = {
    "copying": (f"Repeat this text exactly:\n\n{PASSAGE}", "The mill stood"),
    "editing prose": (
        f"Rewrite this text, with the name Anna changed to Maria:\n\n{PASSAGE}",
        PASSAGE.partition("Anna")[0] + "Maria",
    ),
    "editing code": (
        f"Rename the variable data to scores in this code:\n\n```python\n{CODE}```",
        "```python\n" + CODE.partition("data")[0] + "scores",
    ),
    "no repeats": ("Write a short story about a lighthouse keeper.", ""),
    "explaining": ("Explain why the sky is blue.", ""),
}


def counts_of(llm):
    """Steps, those that verified drafts, drafted tokens, and accepted ones."""
    scheduler = llm._local._engine.scheduler
    drafts = scheduler.load().drafts
    return scheduler._num_plans, drafts.num_runs, drafts.num_tokens, drafts.num_accepted


def timed_reply(llm, task, params):
    """The tokens, and the rate of those after the first."""
    question, beginning = task
    chat = [{"role": "user", "content": question}]
    prompt = llm.get_tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + beginning
    llm.reset_prefix_cache()  # so that a draft model reads the prompt in every round
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    token_ids, times = output.outputs[0].token_ids, output.metrics
    return token_ids, (len(token_ids) - 1) / (times.finished_time - times.first_token_time)


def compare(model, config, tasks, args):
    plain, speculative = (
        LLM(model, device="cpu", max_model_len=1024, speculative_config=each) for each in (None, config)
    )
    params = SamplingParams(temperature=args.temperature, seed=0, max_tokens=args.max_tokens)
    for name in tasks:
        rates, before = {plain: [], speculative: []}, counts_of(speculative)
        for _ in range(args.rounds):
            replies = [timed_reply(llm, TASKS[name], params) for llm in rates]
            assert replies[0][0] == replies[1][0], "speculation changed the tokens"
            for llm, (_, rate) in zip(rates, replies, strict=True):
                rates[llm].append(rate)
        steps, runs, drafted, accepted = (
            (now - then) // args.rounds for now, then in zip(counts_of(speculative), before, strict=True)
        )
        without, with_drafts = map(statistics.median, rates.values())
        yield {
            "model": model,
            "drafter": config.get("model", "ngram"),
            "task": name,
            "tokens": len(replies[0][0]),
            "steps": steps,
            "verifying_steps": runs,
            "drafted": drafted,
            "accepted": accepted,
            "plain_tokens_per_second": round(without, 1),
            "speculative_tokens_per_second": round(with_drafts, 1),
            "speedup": round(with_drafts / without, 3),
        }


def on_cpu(args):
    if args.method in (None, "ngram"):
        yield from compare(args.model or SMALL, NGRAM, TASKS, args)
    if args.method in (None, "draft_model"):
        yield from compare(args.model or LARGE, DRAFT_MODEL, ["editing code", "no repeats", "explaining"], args)


class SwitchedDrafter(Drafter):
    """While it is on, every request gets all the drafts that it may have."""

    is_on = False

    def offer(self, request, most):
        return Offer(most, 1.0) if self.is_on else None

    def draft(self, orders):
        return {request: array("i", range(length)) for request, (_, length) in orders.items()}, []

    def forget(self, request):
        pass


def step_milliseconds(engine, count):
    """Through the engine's own loop, so plain steps overlap with planning and verifying ones do not."""
    for _ in range(3):
        engine.step()
    began = time.perf_counter()
    for _ in range(count):
        engine.step()
    return (time.perf_counter() - began) / count * 1000


def on_gpu(args):
    config = {"method": "ngram", "num_speculative_tokens": GPU_DRAFTS}
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4608, "max_num_seqs": 16}
    llm = LLM(args.model or LLAMA_8B, speculative_config=config, **options)
    yield from verifying_costs(llm._local._engine, args.rounds)


def verifying_costs(engine, rounds, batch_sizes=(1, 16), contexts=(200, 4000), steps=8):
    limits, rng = engine.scheduler.limits, random.Random(0)
    # With drafts that cost nothing, and no chance too small, nothing backs off.
    free = replace(limits.speculation, costs=StepCosts(1000, 0, 0))
    engine.scheduler.limits, backoff.LEAST_CHANCE = replace(limits, speculation=free), 0
    for batch_size in batch_sizes:
        for context in contexts:
            engine.reset(keep_counts=False)  # which makes a new scheduler, with those limits
            drafter = engine.scheduler._drafter = SwitchedDrafter()
            for job_id in range(batch_size):
                engine.add(Job(job_id, rng.choices(range(300), k=context - 50), 500))
            times = {False: [], True: []}
            for _ in range(1 + rounds):  # the first reads the prompts and records the steps
                for drafter.is_on in times:
                    times[drafter.is_on].append(step_milliseconds(engine, steps))
            counts = engine.scheduler.load().drafts
            plain, verifying = (statistics.median(each[1:]) for each in times.values())
            yield {
                "batch_size": batch_size,
                "context": context,
                "drafts": round(counts.num_tokens / counts.num_runs, 2),
                "plain_step_ms": round(plain, 3),
                "verifying_step_ms": round(verifying, 3),
                "ratio": round(verifying / plain, 3),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--model", help="another target model")
    parser.add_argument("--rounds", type=int, default=3, help="of each engine in turn; the median is reported")
    parser.add_argument("--method", choices=["ngram", "draft_model"], help="cpu: only this one")
    parser.add_argument("--max-tokens", type=int, default=128, help="cpu: in a reply")
    parser.add_argument("--temperature", type=float, default=0.0, help="cpu")
    args = parser.parse_args()
    for result in (on_cpu if args.device == "cpu" else on_gpu)(args):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
