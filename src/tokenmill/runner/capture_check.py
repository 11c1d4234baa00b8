"""Whether recorded steps with collectives in them compute what unrecorded ones do.

That depends on the versions of NCCL, torch and the driver, and on how the cards are joined, so each start finds out.
"""

from array import array

import torch
from torch import Tensor

from tokenmill.checks import one_line
from tokenmill.logs import logger
from tokenmill.parallel import Group
from tokenmill.plan import NO_STATE, Chunk, Job, Plan, Sampling, StateUse
from tokenmill.runner.runner import Runner

# Of the hidden states' norm. NCCL may add in another order within a graph; a lost or stale sum is off by about 1.
TOLERANCE = 0.05


def replays_correctly(runner: Runner, everyone: Group) -> bool:
    """All ranks call it, before any job, and get the same answer."""
    runner.is_recording = False
    hidden, drawn = _step(runner, token_id=1)
    runner.is_recording = True
    try:
        for _ in range(2):  # a step is captured when it comes for the second time
            _step(runner, token_id=0)
        replayed, replay_drawn = _step(runner, token_id=1)
    except RuntimeError as error:
        logger.warning("A step could not be captured (%s).", one_line(error))
        return bool(everyone.least(0))
    if torch.equal(replayed, hidden):
        agrees = replay_drawn == drawn
    else:
        agrees = bool((replayed - hidden).norm() <= TOLERANCE * hidden.norm())
    return bool(everyone.least(int(agrees)))


def _step(runner: Runner, token_id: int) -> tuple[Tensor, list[int]]:
    job = Job(0, [token_id], 1, Sampling(temperature=1.0, seed=token_id))
    pages = array("i", range(runner.limits.num_groups))
    chunk = Chunk(job, 0, array("i", [token_id]), pages, decoding=False, samples=True, states=StateUse(NO_STATE, 0))
    result = runner.launch(Plan([chunk], 1)).wait()
    with runner.kernels.active():
        return runner.picked[0].to("cpu", torch.float32, copy=True), result.token_ids
