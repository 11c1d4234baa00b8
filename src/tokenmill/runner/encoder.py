"""An encoder's step: whole prompts, end to end with no padding between them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.interface import Kernels, Recorder
from tokenmill.kernels.operands import Batch
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.pooling import PoolingHead
from tokenmill.plan import Chunk, Limits, Plan
from tokenmill.runner.inputs import lay_out
from tokenmill.runner.pooled import PooledStep, launch_pooling


def blocks_for_a_step(limits: Limits) -> int:
    """Each prompt begins a block."""
    return limits.max_num_batched_tokens // limits.block_size + limits.max_num_seqs


class EncoderRunner:
    """Attention reads keys and values from a cache. Here a layer's are dead once it has run, so all share one."""

    def __init__(
        self, model: Decoder, head: PoolingHead, config: ModelConfig, kernels: Kernels, limits: Limits, *, records: bool
    ) -> None:
        assert head.pooler.encoder is not None
        self._model, self._head, self._encoder = model, head, head.pooler.encoder
        self._kernels, self._limits = kernels, limits
        self._recorder = kernels.recorder() if records else Recorder()
        self._cache = kernels.allocate_cache(model.attention_specs[0], limits.num_blocks, limits.block_size)
        tokens, device = self._recorder.padded(limits.max_num_batched_tokens), kernels.device
        self._buffer = torch.empty(self._layout(tokens)[1], dtype=torch.int32, device=device)
        self._counting = torch.arange(max(tokens, limits.num_blocks), dtype=torch.int32, device=device)
        self._states = torch.empty(tokens, config.hidden_size, dtype=kernels.activation_dtype, device=device)

    def launch(self, plan: Plan) -> PooledStep:
        tokens = self._recorder.padded(plan.num_tokens)

        def body() -> None:
            fields = {name: self._buffer[span] for name, span in self._layout(tokens)[0].items()}
            batch = Batch(
                **fields, block_table=self._counting, has_prefill=True, routing=None, shared=None, states=None, memo={}
            )
            hidden = self._model.embed(batch)
            for layer in self._model.layers:
                hidden = layer(hidden, self._cache, batch)
            self._kernels.take_rows(hidden, self._counting[:tokens], self._states[:tokens])

        with self._kernels.active():
            self._send(plan.chunks, tokens)
            self._recorder.run(("body", tokens), plan.num_tokens, body)
            return launch_pooling(self._head, self._states[: plan.num_tokens], plan.chunks)

    begin = launch

    def caches(self) -> list[torch.Tensor]:
        return [self._cache.keys, self._cache.values]

    def forget_recordings(self) -> None:
        self._recorder.forget()

    def forget_images(self) -> None:
        """It takes none."""

    def _layout(self, tokens: int) -> tuple[dict[str, slice], int]:
        """Of a batch of this padded size."""
        sequences = min(tokens, self._limits.max_num_seqs)
        sizes = dict.fromkeys(("token_ids", "positions", "slots"), tokens) | {"query_starts": sequences + 1}
        return lay_out(sizes | {"context_lengths": sequences, "table_starts": sequences, "num_decoding": 1})

    def _send(self, chunks: Sequence[Chunk], tokens: int) -> None:
        (layout, num_words), block_size = self._layout(tokens), self._limits.block_size
        staging = torch.empty(num_words, dtype=torch.int32, device="cpu", pin_memory=self._buffer.is_cuda)
        words = staging.numpy()
        words.fill(0)
        fields = {name: words[span] for name, span in layout.items()}

        token_ids = np.frombuffer(b"".join([chunk.token_ids for chunk in chunks]), np.int32)
        lengths = np.array([len(chunk.token_ids) for chunk in chunks])
        ends, num_blocks = lengths.cumsum(), -(-lengths // block_size)
        table_starts, num_tokens, num_sequences = num_blocks.cumsum() - num_blocks, len(token_ids), len(chunks)
        within = np.arange(num_tokens) - (ends - lengths).repeat(lengths)

        fields["token_ids"][:num_tokens] = token_ids
        fields["positions"][:num_tokens] = self._places(chunks, token_ids, within, lengths)
        fields["slots"][:num_tokens] = (table_starts * block_size).repeat(lengths) + within
        fields["slots"][num_tokens:] = -1
        fields["query_starts"][1 : num_sequences + 1] = ends
        fields["query_starts"][num_sequences + 1 :] = num_tokens
        fields["context_lengths"][:num_sequences] = lengths
        fields["table_starts"][:num_sequences] = table_starts
        self._buffer[:num_words].copy_(staging, non_blocking=True)

    def _places(
        self,
        chunks: Sequence[Chunk],
        token_ids: NDArray[np.int32],
        within: NDArray[np.int64],
        lengths: NDArray[np.int64],
    ) -> NDArray[np.int64]:
        """Each token's row in the model's table of types and positions."""
        places = within
        if (padding := self._encoder.padding_position) is not None:
            is_real = token_ids != padding
            num_before = is_real.cumsum() - is_real
            places = padding + is_real * (1 + num_before - num_before[within == 0].repeat(lengths))
        seconds = [chunk.job.pooling and chunk.job.pooling.second_start for chunk in chunks]
        if seconds.count(None) < len(seconds):
            starts = [length if second is None else second for second, length in zip(seconds, lengths, strict=True)]
            places = places + self._encoder.num_positions * (within >= np.repeat(starts, lengths))
        return places
