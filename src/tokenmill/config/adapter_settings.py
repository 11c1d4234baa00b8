"""adapter_config.json: the settings that shape an adapter's effect, and a refusal of those that are not implemented."""

import math
import re
import reprlib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from tokenmill.config import kinds
from tokenmill.config.adapter_names import is_token_table, is_vocabulary
from tokenmill.config.entries import Entries
from tokenmill.config.json_file import read_json

# These steer training, or say which tensors were saved, which the tensors' names say too.
_WITHOUT_EFFECT = frozenset(
    """auto_mapping peft_version inference_mode runtime_config merge_weights lora_dropout fan_in_fan_out bias
    target_modules exclude_modules layers_to_transform layers_pattern ensure_weight_tying target_modules_to_tie
    megatron_core qalora_group_size loftq_config eva_config corda_config astra_config lora_ga_config
    unsloth_training_method unsloth_load_in_4bit""".split()  # noqa: SIM905
)
# The other ways to start an adapter also subtract from the base's weights, or quantise them.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS_WITH_ANOTHER_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_UNSLOTHS_MARK = "unsloth"  # older versions of Unsloth wrote it as the revision, though no base has such a branch

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class AdapterSettings:
    base: str | None
    base_revision: str | None
    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    modules_to_save: list[str]
    token_indices: dict[str, list[int]]  # by the end of a module's name; "" is the token embedding

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _first_match(self.alpha_pattern, module, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def token_ids_of(self, module: str) -> list[int]:
        """A tied lm_head that has no list of its own follows the embedding's."""
        own = (end for end in self.token_indices if end and module.endswith(end))
        shared = (end for end in self.token_indices if is_vocabulary(module) and (not end or is_token_table(end)))
        return next((self.token_indices[end] for end in chain(own, shared)), [])

    def trains_a_copy_of(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save))


def _first_match(patterns: dict[str, _Value], module: str, default: _Value) -> _Value:
    return next((value for key, value in patterns.items() if _as_ending(key).match(module)), default)


def _as_ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def read_settings(path: Path, source: str) -> AdapterSettings:
    entries = Entries(
        read_json(path),
        origin=f"the adapter_config.json of {source!r}",
        remedy="if the entry is a mistake, correct or remove it; if not, merge the adapter with PEFT",
    )
    _refuse_other_methods(entries)
    revision = entries.get("revision", kinds.TEXT_OR_EMPTY)
    settings = AdapterSettings(
        base=entries.get("base_model_name_or_path", kinds.TEXT_OR_EMPTY),
        base_revision=None if revision == _UNSLOTHS_MARK else revision,
        rank=entries.count("r", 8),
        alpha=entries.get("lora_alpha", kinds.NUMBER, 8.0),
        rank_pattern=entries.get("rank_pattern", _patterns_of(kinds.POSITIVE), {}),
        alpha_pattern=entries.get("alpha_pattern", _patterns_of(kinds.NUMBER), {}),
        use_rslora=entries.switch("use_rslora", False),
        use_dora=entries.switch("use_dora", False),
        lora_bias=entries.switch("lora_bias", False),
        modules_to_save=[*entries.get("modules_to_save", _MODULES, []), *entries.get("modules_to_tie", _MODULES, [])],
        token_indices=entries.get("trainable_token_indices", _TOKEN_INDICES, {}),
    )
    if settings.use_dora and settings.lora_bias:
        raise entries.error("use_dora and lora_bias are both set, which PEFT does not allow")
    # PEFT adds each variant of LoRA as an entry that is null or false unless the variant is in use.
    for key in sorted(entries.values.keys() - entries.keys_read - _WITHOUT_EFFECT):
        if value := entries.values[key]:
            raise entries.error(f"{reprlib.repr(key)[1:-1]}={reprlib.repr(value)} is not supported")
    return settings


def _refuse_other_methods(entries: Entries) -> None:
    if (method := entries.get("peft_type")) != "LORA":
        raise entries.error(f"peft_type={reprlib.repr(method)} is not supported (only 'LORA' is)")
    if (task := entries.get("task_type")) in _TASKS_WITH_ANOTHER_HEAD:
        raise entries.error(f"task_type={task!r} is not supported, as it does not generate text")
    start = entries.get("init_lora_weights", default=True)
    if str(start).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise entries.error(
            f"init_lora_weights={reprlib.repr(start)} is not supported, as it needs a base that PEFT has altered"
        )


def _patterns_of(kind: kinds.Kind) -> kinds.Kind:
    def normalise(value: Any) -> dict[str, Any]:
        try:
            for key in kinds.MAPPING.normalise(value):
                _as_ending(key)
        except (re.error, OverflowError, RecursionError):
            raise ValueError from None
        return {key: kind.normalise(each) for key, each in value.items()}

    return kinds.Kind(f"a map from regular expressions to values, each {kind.description}", normalise)


def _token_indices(value: Any) -> dict[str, list[int]]:
    lists = value if isinstance(value, dict) else {"": value}
    return {module: [kinds.integer(0).normalise(index) for index in indices] for module, indices in lists.items()}


_MODULES = kinds.Kind("a list of names", kinds.NAMES.normalise)
_TOKEN_INDICES = kinds.Kind("a list of token ids, or a map from modules to such lists", _token_indices)
