"""What the name of a tensor that PEFT saved says about it."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Role = Literal[
    "down",
    "up",
    "up_bias",
    "table_down",
    "table_up",
    "magnitudes",
    "token_rows",  # trainable_token_indices
    "copy",  # a tensor of a module in modules_to_save, which PEFT trains in place of the base's
    "original",  # the base's tensor that such a copy stands in for
    "base",  # a tensor of the base, and whatever else PEFT did not name
]

HEAD = "lm_head"
_TOKEN_TABLES = ("embed_tokens", "wte")

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = re.compile(r"(module\.)?(base_model\.model\.)+")
_TEXT_MODEL = re.compile(r"(model\.)?(language|text)_model\.(model\.)?")  # within a model that also sees images
_VISION = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|visual|vision_model|connector|audio_tower|embed_(vision|audio))(\.|$)"
)
_MIXTURE = re.compile(r"\.((mlp|block_sparse_moe)\.(experts|gate|router)|\d+\.(experts|router))(\.|$)")
_OF_KEYS = re.compile(r"layers\.(\d+)\.self_attn\.(attn\.)?[kv]_")  # projections, norms and scales
_ADAPTER = r"(\.(?P<adapter>(?!weight$|bias$)[^.]+))?"  # save_pretrained() removes the adapter's name; state_dict() not
_ENDINGS: dict[Role, str] = {
    "down": rf"lora_A{_ADAPTER}\.weight",
    "up": rf"lora_B{_ADAPTER}\.weight",
    "up_bias": rf"lora_B{_ADAPTER}\.bias",
    "table_down": rf"lora_embedding_A{_ADAPTER}",
    "table_up": rf"lora_embedding_B{_ADAPTER}",
    "magnitudes": rf"lora_magnitude_vector{_ADAPTER}(\.weight)?",
    "token_rows": rf"token_adapter\.trainable_tokens_delta{_ADAPTER}",
    "copy": rf"modules_to_save{_ADAPTER}\.(?P<leaf>.+)",
    "original": r"original_module\.(?P<leaf>.+)",
    "base": r"(token_adapter\.)?base_layer\.(?P<leaf>.+)",
}
_PATTERNS = {role: re.compile(rf"(?P<module>.+?)\.{ending}") for role, ending in _ENDINGS.items()}


class PeftName(NamedTuple):
    role: Role
    module: str  # without PEFT's prefix
    leaf: str  # the tensor's name within the module, for the roles copy, original and base
    adapter: str | None

    @property
    def plain(self) -> str:
        """The name that the tensor has in a model without PEFT."""
        return f"{self.module}.{self.leaf}".lstrip(".")

    @property
    def is_adapters_own(self) -> bool:
        return self.role not in ("original", "base")


def parse_name(name: str) -> PeftName:
    name = _WRAPPERS.sub("", name)
    if prefix := _PREFIX.match(name):
        name = name[prefix.end() :]
    for role, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(name):
            groups = match.groupdict()
            return PeftName(role, groups["module"], groups.get("leaf", ""), groups.get("adapter"))
    module, _, leaf = name.rpartition(".")
    return PeftName("base", module, leaf, None)


def bare(name: str) -> str:
    """Without the prefix that a model saved with no head lacks, so that either spelling of a name finds the other."""
    return re.sub(r"^(model|transformer)\.", "", in_text_model(name))


def in_text_model(name: str) -> str:
    """The name that a tensor or module of a multimodal model has in the text model alone."""
    if not (prefix := _TEXT_MODEL.match(name)):
        return name
    rest = name[prefix.end() :]
    return rest if rest.startswith(HEAD) else f"model.{rest}"


def is_for_images(name: str) -> bool:
    return _VISION.match(name) is not None


def is_in_mixture(name: str) -> bool:
    """Whether it belongs to an expert or to a router."""
    return _MIXTURE.search(name) is not None


def is_idle(name: str, cache_owners: Sequence[int]) -> bool:
    """Whether it is for the keys or values of a layer that reads another's. Gemma 4's checkpoints have such tensors."""
    found = _OF_KEYS.search(name) if cache_owners else None
    return found is not None and (layer := int(found[1])) < len(cache_owners) and cache_owners[layer] != layer


def is_token_table(module: str) -> bool:
    return module.rpartition(".")[2] in _TOKEN_TABLES


def is_vocabulary(module: str) -> bool:
    """Whether it is one of the two modules that have a row for each token, and that a model may tie."""
    return in_text_model(module) == HEAD or is_token_table(module)
