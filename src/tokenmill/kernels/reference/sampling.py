"""The draw: the argmax of logits / temperature + Gumbel noise, over the tokens that pass the filters.

The noise is a hash of the seed, the position and the token id, so a draw depends on nothing else in its batch.
Tuned kernels compute the same hash, and find the same tokens without the sort.
"""

import torch
from torch import Tensor

from tokenmill.kernels.operands import Draws
from tokenmill.plan import NO_TOKEN

WORD = 0xFFFFFFFF


def sample(logits: Tensor, draws: Draws) -> Tensor:
    top = logits.amax(-1, keepdim=True)  # NaN if the row holds one
    token_ids = logits.argmax(-1)  # the lowest id among equals
    if bool((draws.temperature > 0).any()):
        scaled = (logits - top) / draws.temperature.where(draws.temperature > 0, 1.0)[:, None]
        scores = (scaled + gumbel_noise(draws, logits.shape[1])).where(passes_filters(scaled, draws), -torch.inf)
        token_ids = torch.where(draws.temperature > 0, scores.argmax(-1), token_ids)
    return token_ids.where(top[:, 0].isfinite(), NO_TOKEN)


def passes_filters(scaled: Tensor, draws: Draws) -> Tensor:
    """min_p, then top_k, then top_p over what is left. Equal logits stay or go together."""
    ranked = scaled.sort(-1, descending=True).values
    top_k = draws.top_k.where(draws.top_k > 0, scaled.shape[1]).long()[:, None]
    floor = torch.maximum(draws.min_p.log()[:, None], ranked.gather(1, top_k - 1))
    weights = ranked.exp().where(ranked >= floor, 0.0).double()
    likelier = weights.cumsum(-1) - weights
    in_nucleus = (likelier < draws.top_p[:, None] * weights.sum(-1, keepdim=True)) | (draws.top_p[:, None] >= 1)
    in_nucleus[:, 0] = True
    return scaled >= torch.maximum(floor, ranked.where(in_nucleus, torch.inf).amin(-1, keepdim=True))


def gumbel_noise(draws: Draws, vocab_size: int) -> Tensor:
    low, high, position = (word.long()[:, None] & WORD for word in (draws.seed_low, draws.seed_high, draws.position))
    inner_key = _mix(low + _mix(position))
    outer_key = _mix(high ^ inner_key)
    bits = _mix(_mix(torch.arange(vocab_size, device=low.device) ^ inner_key) + outer_key)
    # A large noise comes from a small uniform, where float32 is dense: rare tokens keep their true odds.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-torch.log1p(-uniform)).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on unsigned 32-bit words held in int64."""
    x = x & WORD
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & WORD
    return x ^ (x >> 16)
