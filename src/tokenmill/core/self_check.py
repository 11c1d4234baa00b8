"""Finds out at start whether a borrowed model is right on packed, chunked tokens, and whether it can be captured.

No list could say so for a repository's code, or for the models of transformers' next version.
"""

import random
import warnings
from array import array
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.config.borrowed import refusal
from tokenmill.config.engine import EngineConfig
from tokenmill.config.model import ModelConfig
from tokenmill.layers.decoder import Decoder
from tokenmill.logs import logger
from tokenmill.models.borrowed.decoder import BorrowedDecoder, TheirModel
from tokenmill.models.borrowed.loading import refusing_failures
from tokenmill.models.borrowed.survey import alone
from tokenmill.parallel import ALONE
from tokenmill.plan import Chunk, Job, Limits, Plan, Sampling
from tokenmill.runner.capture_check import replays_correctly
from tokenmill.runner.runner import Runner

# The tokens that each of three sequences has in each step. Within a step, those that decode come first.
STEPS = ((5, 3, 4), (1, 4, 2), (1, 1, 5), (1, 1, 1))
NUM_TOKENS = 16  # more than any of them has in all, and within one block
# The median relative error that rounding may explain, by the bytes of a number. A near tie in a router upsets few rows.
ISOLATION_TOLERANCE = {4: 1e-4, 2: 0.02}
EAGER_TOLERANCE = {4: 2e-3, 2: 0.2}


def checked(model: Decoder, config: EngineConfig, block_size: int) -> Decoder:
    assert isinstance(model, BorrowedDecoder)
    shape, on_gpu = config.model, model.theirs.kernels.device.type == "cuda"
    with refusing_failures(shape):
        _check_isolation(model.theirs, shape)
        _check_numbering(model.theirs, shape)
        _check_against_eager(_runner(model, shape, block_size), model.theirs, shape)
    if not on_gpu or config.args.enforce_eager:  # a CPU's recordings hold only our own kernels
        return model
    recordable = replace(model, can_be_recorded=True)
    runner = _runner(recordable, shape, block_size)
    if not _waits_for_device(runner, shape) and replays_correctly(runner, ALONE.everyone):
        return recordable
    logger.info("The layers of %s cannot be captured in CUDA graphs, so short steps are slower.", shape.family)
    return model


def _check_isolation(model: TheirModel, config: ModelConfig) -> None:
    """Without attention, a token's state may depend on its id and position, but not on its place or its company."""
    rng, length = random.Random(0), config.context_length
    tokens = [(rng.randrange(config.vocab_size), rng.randrange(min(length, 64))) for _ in range(2 * NUM_TOKENS)]
    kept, others = tokens[:NUM_TOKENS], tokens[NUM_TOKENS:]
    distant = [(rng.randrange(config.vocab_size), length - 1) for _ in others]

    def states(step: list[tuple[int, int]]) -> Tensor:
        token_ids, positions = torch.tensor(step, device=model.kernels.device).T
        return model.states(token_ids, positions, alone).float()

    first, second = states(kept + others)[:NUM_TOKENS], states(distant + kept[::-1])[NUM_TOKENS:].flip(0)
    if not (first.isfinite().all() and second.isfinite().all()):
        raise refusal(config.family, "its states are not finite, as it overflows this dtype or bypasses its nn.Linear")
    if _error(second, first) > ISOLATION_TOLERANCE[model.kernels.activation_dtype.itemsize]:
        raise refusal(
            config.family,
            "tokens affect each other outside attention, as through recurrent layers, convolutions, or positions "
            "that do not come from position_ids alone",
        )


def _check_numbering(model: TheirModel, config: ModelConfig) -> None:
    positions = torch.arange(NUM_TOKENS, device=model.kernels.device)
    token_ids = config.vocab_size // 2 + positions % 2  # unlikely to be padding, which some do not count
    ours, theirs = (model.states(token_ids, each, alone).float() for each in (positions, None))
    if _error(ours, theirs) > ISOLATION_TOLERANCE[4]:  # the very same operations, so rounding plays no part
        raise refusal(config.family, "it does not count positions from 0")


def _check_against_eager(runner: Runner, model: TheirModel, config: ModelConfig) -> None:
    jobs, plans = _plans(config)
    eager = [model.eager_logits(job.prompt_token_ids) for job in jobs]
    ours, theirs = [], []
    for plan in plans:
        runner.launch(plan).wait()
        ours.append(model.logits(runner.picked[: len(jobs)], None))
        theirs += [logits[chunk.end - 1] for logits, chunk in zip(eager, plan.chunks, strict=True)]
    error = _error(*(logits - logits.mean(1, keepdim=True) for logits in (torch.cat(ours), torch.stack(theirs))))
    if not error <= EAGER_TOLERANCE[model.kernels.dtype.itemsize]:
        hint = "" if model.kernels.dtype == torch.float32 else ' (dtype="float32" shows whether rounding is to blame)'
        raise refusal(config.family, f"on our attention its logits differ from its own eager ones by {error:.1%}{hint}")


def _waits_for_device(runner: Runner, config: ModelConfig) -> bool:
    """A capture would fail on that too, but may leave torch's allocator unusable."""
    runner.is_recording, mode = False, torch.cuda.get_sync_debug_mode()
    plan = _plans(config)[1][0]
    runner.launch(plan).wait()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step = runner.launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    step.wait()
    return any("called a synchronizing" in str(each.message) for each in caught)


def _runner(model: BorrowedDecoder, config: ModelConfig, block_size: int) -> Runner:
    count, kernels = len(STEPS[0]), model.theirs.kernels
    limits = Limits(NUM_TOKENS, count, NUM_TOKENS, count, block_size, prefix_caching=False)
    return Runner(model, config, kernels, limits, kernels.dtype, ALONE.shards)


def _plans(config: ModelConfig) -> tuple[list[Job], list[Plan]]:
    rng, plans = random.Random(0), []
    prompts = [rng.choices(range(config.vocab_size), k=sum(sizes)) for sizes in zip(*STEPS, strict=True)]
    jobs = [Job(number, prompt, 1, Sampling()) for number, prompt in enumerate(prompts)]
    for step, sizes in enumerate(STEPS):
        chunks = []
        for number, (job, size) in enumerate(zip(jobs, sizes, strict=True)):
            start = sum(earlier[number] for earlier in STEPS[:step])
            token_ids = array("i", job.prompt_token_ids[start : start + size])
            chunks.append(Chunk(job, start, token_ids, array("i", [number]), decoding=size == 1, samples=True))
        plans.append(Plan(chunks, sum(sizes)))
    return jobs, plans


def _error(rows: Tensor, expected: Tensor) -> float:
    return float(((rows - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).median())
