"""Which of a model's files hold its weights. Only these are downloaded."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from tokenmill.config.files import ModelFiles
from tokenmill.config.json_file import read_json
from tokenmill.errors import ModelError
from tokenmill.logs import logger

# For each load format: the name of the whole checkpoint, then patterns for a checkpoint with no index, in order.
_FILE_NAMES = {
    "safetensors": ("model.safetensors", ("model-*-of-*.safetensors", "*.safetensors")),
    "pt": ("pytorch_model.bin", ("pytorch_model-*-of-*.bin", "gptq_model-*.bin")),
}
_OTHER_LAYOUTS = ("consolidated", "adapter_model", ".")  # Mistral's own names, PEFT's, and hidden files


@dataclass(frozen=True)
class WeightFiles:
    names: list[str]
    index: dict[str, str]  # for each tensor, the file that holds it; empty where the checkpoint has no index


def select_weight_files(files: ModelFiles, load_format: str) -> WeightFiles:
    formats = [load_format] if load_format in _FILE_NAMES else list(_FILE_NAMES)
    present = [name for name in formats if _candidates(files, name)]
    if not present:
        wanted = " or ".join(_FILE_NAMES[name][0] for name in formats)
        remedy = "try load_format='auto'" if load_format in _FILE_NAMES else "name a model that has weights"
        raise ModelError(f"{files.source!r} has no {wanted}, whole or sharded; {remedy}, or load_format='dummy'.")
    # A format that is already on disk saves downloading the same weights again.
    chosen = next((name for name in present if any(map(files.on_disk, _candidates(files, name)))), present[0])

    whole, _ = _FILE_NAMES[chosen]
    index_name = f"{whole}.index.json"
    if index_name not in files.names:
        return WeightFiles(_candidates(files, chosen), {})
    index = _read_index(files, index_name)
    shards = sorted(set(index.values()))
    missing = [shard for shard in shards if shard not in files.names]
    if whole in files.names and whole not in shards:
        # Saving a model over an older one leaves the other layout's index, or its whole file, behind.
        if missing:
            return WeightFiles([whole], {})
        logger.warning(
            "%s has both %s and %s; reading the shards that the index lists.", files.source, whole, index_name
        )
    if missing:
        raise ModelError(f"{files.source!r} lacks {missing[0]!r}, which {index_name} lists; download or copy it again.")
    return WeightFiles(shards, index)


def _candidates(files: ModelFiles, load_format: str) -> list[str]:
    whole, patterns = _FILE_NAMES[load_format]
    names = sorted(name for name in files.names if "/" not in name and not name.startswith(_OTHER_LAYOUTS))
    for pattern in (whole, *patterns, f"{whole}.index.json"):
        if matches := [name for name in names if fnmatchcase(name, pattern)]:
            return matches
    return []


def _read_index(files: ModelFiles, name: str) -> dict[str, str]:
    (path,) = files.fetch([name])
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(shard, str) for shard in index.values()):
        raise ModelError(f"{path} has no weight_map from tensors to files; download or copy it again.")
    return index
