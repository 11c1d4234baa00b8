"""The real engine process, scheduler and all, with a parrot in place of the model: it repeats its prompt for ever.

`python -m tests.server.stand_in serve MODEL ...` is `tokenmill serve` on it. It needs no weights and no torch, and
its steps take STAND_IN_STEP_SECONDS. Some `logit_bias` values make a job misbehave: see MISHAPS.
STAND_IN_REPLICA_1=fail, hang or short makes that replica's start differ from the others'.
With STAND_IN_SEES=1, a picture becomes words, and transformers is not imported.
A prompt that holds `say(text)` gets that text, and then the end token. Of several, the last counts.
"""

import functools
import os
import re
import sys
import time
import types

from tokenmill.core.started import Started
from tokenmill.errors import CapacityError
from tokenmill.plan import NO_TOKEN, Limits, StepResult, TokenScore
from tokenmill.text.tokenizer import Tokenizer

MODULE = "tests.server.stand_in"
MISHAPS = {
    "nan": 0.11,
    "raise": 0.22,
    "hang": 0.33,
    "slow": 0.44,
    "crawl": 0.55,
}  # the bias on token 0; each begins at the third token
PAUSE_SECONDS = {MISHAPS["slow"]: 0.02, MISHAPS["crawl"]: 0.2, MISHAPS["hang"]: 3600}  # of each step


def say(text):
    """For a message or a tool's result, in any API. It takes two tokens for each byte."""
    return f"@@{text.encode().hex()}@@"


class Scripts:
    def __init__(self, folder):
        self._tokenizer = functools.cache(lambda: Tokenizer(folder))
        self._has_tokenizer = folder is not None
        self._by_job = {}

    def of(self, job):
        """The tokens to write, or None."""
        if job.id not in self._by_job:
            self._by_job[job.id] = self._read(job.prompt_token_ids) if self._has_tokenizer else None
        return self._by_job[job.id]

    def _read(self, token_ids):
        tokenizer = self._tokenizer()
        if not (found := re.findall("@@((?:[0-9a-f]{2})*)@@", tokenizer.decode(token_ids))):
            return None
        return [*tokenizer.encode(bytes.fromhex(found[-1]).decode(), add_special_tokens=False), tokenizer.eos_token_id]


class Parrot:
    """Token i has logprob -i and rank i + 1, except that token 0 has minus infinity."""

    step_seconds = float(os.environ.get("STAND_IN_STEP_SECONDS", 0))
    scripts = Scripts(None)

    def launch(self, plan):
        result, self._pause = StepResult([]), self.step_seconds
        for chunk in plan.chunks:
            job = chunk.job
            if chunk.scored:
                following = job.prompt_token_ids[chunk.scored.start + 1 : chunk.scored.stop + 1]
                result.prompt_scores[job.id] = [score(token, job.sampling.prompt_logprobs) for token in following]
        for chunk in plan.drawing():
            job = chunk.job
            result.token_ids.append(self._draw(job, chunk.end - len(job.prompt_token_ids)))
            if job.sampling.logprobs is not None:
                result.scores.setdefault(job.id, []).append(score(result.token_ids[-1], job.sampling.logprobs))
        if self._pause:
            time.sleep(self._pause)
        return types.SimpleNamespace(wait=lambda: result)

    def begin(self, plan):
        """A token that its mask forbids fails the job, as NaN does."""
        import numpy as np

        step, mask_of = self.launch(plan), {}

        def masks_for(draws):
            masks = np.zeros((len(draws), -(-self.vocab_size // 32)), np.uint32)
            mask_of.update(zip(draws, masks, strict=True))
            return masks

        def finish():
            token_ids = step.wait().token_ids
            for draw, mask in mask_of.items():
                word, bit = divmod(token_ids[draw], 32)
                token_ids[draw] = token_ids[draw] if int(mask[word]) >> bit & 1 else NO_TOKEN
            return step

        return types.SimpleNamespace(draft_ids=list, masks_for=masks_for, finish=finish)

    def _draw(self, job, index):
        mishap = job.sampling.edits and index >= 2 and job.sampling.edits.logit_bias.get(0)
        if mishap == MISHAPS["nan"]:
            return NO_TOKEN
        if mishap == MISHAPS["raise"]:
            raise RuntimeError("the card fell off the bus")
        if mishap in PAUSE_SECONDS:
            self._pause = PAUSE_SECONDS[mishap]
        if script := self.scripts.of(job):
            return script[min(index, len(script) - 1)]
        return job.prompt_token_ids[index % len(job.prompt_token_ids)]


def score(token_id, count):
    logprobs = [-float(token) if token else -float("inf") for token in (token_id, *range(count))]
    return TokenScore(logprobs[0], token_id + 1, list(range(count)), logprobs[1:])


def describe_picture(picture, settings, vision, tokenizer):
    from tokenmill.api.images.layouts import Layout

    size = f"{picture.width}x{picture.height} " if settings.get("do_image_splitting", True) else ""
    return Layout(tokenizer.encode(f"[{size}{bytes(picture.getpixel((0, 0))).hex()}]", add_special_tokens=False), [])


def start_runner(config):
    args = config.args
    oddity = os.environ.get(f"STAND_IN_REPLICA_{config.replica}")
    if oddity == "fail":
        raise CapacityError("The card is full.")
    time.sleep(3600 if oddity == "hang" else float(os.environ.get("STAND_IN_LOAD_SECONDS", 0)))
    length, sequences = args.max_model_len or config.model.context_length, args.max_num_seqs or 256
    length //= 2 if oddity == "short" else 1
    blocks = args.num_gpu_blocks_override or sequences * -(-length // 16)
    limits = Limits(length, sequences, args.max_num_batched_tokens or 8192, blocks, 16)
    Parrot.scripts, Parrot.vocab_size = Scripts(config.tokenizer_folder), config.model.vocab_size
    return Started(Parrot(), limits, "cpu", "float32", close=lambda: None)


if __name__ == "__main__":
    if sys.argv[1].isdecimal():  # the socket's descriptor: this is the child
        sys.modules["tokenmill.core.startup"] = types.SimpleNamespace(start_runner=start_runner)
        from tokenmill.core.process import main
    else:
        from tokenmill.api import child
        from tokenmill.cli.main import main

        child.ENGINE_MODULE = MODULE
        if os.environ.get("STAND_IN_SEES"):
            from tokenmill.api.images import expansion

            expansion.lay_out, expansion.processor_class = describe_picture, lambda family: None
    sys.exit(main())
