"""Shares the work out among as many plans as a pipeline has stages, so that each stage has one to run."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from tokenmill.plan import Limits
from tokenmill.scheduler.request import Request

MIN_TOKENS = 512  # a step with fewer spends its time on reading the weights, so cutting it further gains nothing


class Share(NamedTuple):
    """The most that the next plan may take."""

    tokens: int
    running: int  # requests


def next_share(running: Sequence[Request], waiting: Sequence[Request], limits: Limits) -> Share:
    stages, most = limits.num_stages, limits.max_num_batched_tokens
    share = Share(most, -(-len(running) // stages))
    if stages == 1 or not limits.chunked_prefill:
        return share
    tokens = 0
    for request in chain(running, waiting):
        if (tokens := tokens + request.num_uncomputed(None)) >= stages * most:
            break
    return share._replace(tokens=min(max(-(-tokens // stages), MIN_TOKENS, limits.whole_image_tokens), most))
