"""The sampling defaults and end tokens of generation_config.json."""

import difflib
from dataclasses import dataclass
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.errors import ValidationError

_SAMPLING_KINDS = {
    "temperature": kinds.NUMBER,
    "top_p": kinds.FRACTION,
    "top_k": kinds.integer(-1),
    "min_p": kinds.NUMBER,
    "repetition_penalty": kinds.POSITIVE_NUMBER,
    "presence_penalty": kinds.NUMBER,
    "frequency_penalty": kinds.NUMBER,
    "skip_special_tokens": kinds.SWITCH,
    "max_new_tokens": kinds.POSITIVE,
}
_TOKEN_IDS = kinds.Kind(
    "a token id or a list of them",
    lambda value: [kinds.integer(-1).normalise(token) for token in (value if isinstance(value, list) else [value])],
)


@dataclass(frozen=True)
class GenerationConfig:
    sampling_defaults: dict[str, Any]  # keyed by SamplingParams' field names
    eos_token_ids: tuple[int, ...]  # these end a request, beside the tokenizer's own end token
    max_tokens_cap: int | None  # a limit on every request, which only the user sets


def generation_config(
    *,
    model_files: list[Entries],  # generation_config.json if the model has one, then config.json
    defaults: Entries | None,  # where sampling defaults come from: the first of those, the user's own file, or nowhere
    overrides: dict[str, Any],
    vocab_size: int,
) -> GenerationConfig:
    _check_names(overrides)
    overridden = Entries(overrides, "override_generation_config", "correct it")
    sources = [overridden] if defaults is None else [overridden, defaults]
    chosen_by_user = [source for source in sources if source not in model_files]

    sampling = {key: _first(sources, key, kind) for key, kind in _SAMPLING_KINDS.items()}
    sampling["max_tokens"] = sampling.pop("max_new_tokens")
    eos_token_ids = _first([*sources, *model_files], "eos_token_id", _TOKEN_IDS) or []
    return GenerationConfig(
        sampling_defaults={key: value for key, value in sampling.items() if value is not None},
        # An id outside the vocabulary can never be sampled, and must never index the logits.
        eos_token_ids=tuple(dict.fromkeys(token for token in eos_token_ids if 0 <= token < vocab_size)),
        max_tokens_cap=_first(chosen_by_user, "max_new_tokens", kinds.POSITIVE),
    )


def _first(sources: list[Entries], key: str, kind: kinds.Kind) -> Any:
    return next((source.get(key, kind) for source in sources if source.get(key) is not None), None)


def _check_names(overrides: dict[str, Any]) -> None:
    known = [*_SAMPLING_KINDS, "eos_token_id"]
    for key, value in overrides.items():
        if key not in known and (key, value) != ("do_sample", True):
            nearest = difflib.get_close_matches(key, known, 1)
            remedy = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(known)}."
            raise ValidationError(
                f"override_generation_config cannot set {key!r}; {remedy}", parameter="override_generation_config"
            )
