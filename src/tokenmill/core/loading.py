"""Builds the model from its checkpoint, with whatever adapters the arguments ask for."""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from tokenmill.config.adapter_names import is_for_images
from tokenmill.config.engine import EngineConfig
from tokenmill.config.quantisation import describe_quantisation
from tokenmill.core.adapters.base import BaseWeights
from tokenmill.core.adapters.reader import AdapterReader, dora_gains, staged
from tokenmill.core.adapters.store import AdapterSupply
from tokenmill.core.offloading import offloading
from tokenmill.errors import ValidationError
from tokenmill.kernels.interface import Kernels
from tokenmill.layers.adapters import AdapterBank
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.multi_token import MultiTokenHead
from tokenmill.layers.pooling import PoolingHead
from tokenmill.layers.rotary import Rotary
from tokenmill.logs import logger
from tokenmill.models.building import load_model
from tokenmill.models.loader import Weights
from tokenmill.models.pooling_head import read_pooling_head
from tokenmill.models.qwen3_5_head import build_head
from tokenmill.parallel import Peers
from tokenmill.plan import Limits
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.adapter import Adapter, read_adapter
from tokenmill.weights.checkpoint import Checkpoint, open_checkpoint
from tokenmill.weights.ledger import Ledger, NotedCheckpoint
from tokenmill.weights.merging import MergedCheckpoint
from tokenmill.weights.unwrapping import unwrapped


class Loaded(NamedTuple):
    model: Decoder
    adapters: AdapterSupply | None = None  # if any will be applied at run time
    pooling_head: PoolingHead | None = None
    multi_token_head: MultiTokenHead | None = None


def load(config: EngineConfig, kernels: Kernels, limits: Limits, peers: Peers, ledger: Ledger) -> Loaded:
    began, shape = time.perf_counter(), config.model
    rotary = None
    if shape.rotary is not None:
        sizes = limits.max_model_len, limits.max_num_batched_tokens
        rotary = Rotary(shape.rotary, *sizes, kernels.device, takes_images=config.vision is not None)
    loaded = _read(config, kernels, rotary, peers, ledger)
    if shape.borrowed is not None:
        from tokenmill.core.self_check import checked  # imports transformers

        loaded = loaded._replace(model=checked(loaded.model, config, limits.block_size))
    traits = filter(None, [shape.family, str(kernels.dtype).removeprefix("torch."), describe_quantisation(shape)])
    logger.info("Loaded %s (%s) in %.1f s.", config.args.model, ", ".join(traits), time.perf_counter() - began)
    return loaded


def _read(config: EngineConfig, kernels: Kernels, rotary: Rotary | None, peers: Peers, ledger: Ledger) -> Loaded:
    args = config.args
    adapter = read_adapter(config.adapter).without_idle(config.model.cache_owners) if config.adapter else None
    bank = AdapterBank(kernels, args.max_loras, args.max_lora_rank, lambda module: True) if args.enable_lora else None
    with open_checkpoint(config, kernels.device) as stored, ExitStack() as stack:
        plain = unwrapped(stored, config.files.source, has_adapter=adapter is not None)
        base = stack.enter_context(NotedCheckpoint(plain, ledger))
        if config.vision is None or not peers.everyone.is_first:  # so there will be no tower here
            base.note_unused(is_for_images)
        offload = stack.enter_context(offloading(config, kernels, is_first_stage=peers.stages.is_first))
        weights = Weights(config.model, base, kernels, rotary, None, peers, offload)
        if config.model.pooler is not None:
            head = read_pooling_head(config.model, base, config.files, _label_token_ids(config))
            return Loaded(load_model(weights), pooling_head=head)
        if adapter is None:
            model, supply = _build(config, replace(weights, bank=bank)), None
        else:
            merged = MergedCheckpoint(stored, adapter)
            bank = bank or AdapterBank(kernels, 1, adapter.max_rank, lambda module: _is_left_out(module, merged))
            noted = stack.enter_context(NotedCheckpoint(merged, ledger))
            model = _build(config, replace(weights, checkpoint=noted, bank=bank))
            merged.check_used()
            supply = None if merged.unmerged is None else _supply_of_own(config, merged.unmerged, plain, bank)
        loaded = Loaded(model, supply)
        if config.drafts_by_head:
            loaded = loaded._replace(multi_token_head=build_head(model, weights, config.files.source))
    if bank is None or not args.enable_lora:
        return loaded
    return loaded._replace(adapters=AdapterSupply(bank.fill, AdapterReader(config, bank, adapter)))


def _build(config: EngineConfig, weights: Weights) -> Decoder:
    if config.model.borrowed is None:
        return load_model(weights)
    from tokenmill.models.borrowed.loading import load_borrowed  # imports transformers

    return load_borrowed(config, weights)


def _label_token_ids(config: EngineConfig) -> list[int]:
    tokens = config.model.pooler.label_tokens if config.model.pooler else ()
    if not tokens or config.tokenizer_folder is None:
        return []
    pipeline, token_ids = Tokenizer(config.tokenizer_folder).pipeline, []
    for token in tokens:
        if (token_id := pipeline.token_to_id(token)) is None or token_id >= config.model.vocab_size:
            raise ValidationError(
                f"classifier_from_token names {token!r}, which is not a token of this model; "
                "spell it as the tokenizer's vocabulary does.",
                parameter="hf_overrides",
            )
        token_ids.append(token_id)
    return token_ids


def _is_left_out(module: str, merged: MergedCheckpoint) -> bool:
    """Known once the module's matrix has been read, which is before the loader asks for its slots."""
    return merged.unmerged is not None and module in merged.unmerged.changes


def _supply_of_own(config: EngineConfig, adapter: Adapter, base: Checkpoint, bank: AdapterBank) -> AdapterSupply:
    if config.args.enable_lora:
        raise ValidationError(
            f"The adapter {adapter.source!r} cannot be merged into its quantised base, so enable_lora cannot add "
            "others to it; pass the base as the model, and this adapter with the requests.",
            parameter="enable_lora",
        )
    gains = dora_gains(adapter, BaseWeights(base, bank, bank.kernels.device))
    return AdapterSupply(bank.fill, None, own=(adapter.digest, staged(adapter, gains, bank)))
